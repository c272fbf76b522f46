"""What the two pages show, read through an HTML parser."""

import json
import re
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from report.full_run import write_full_run
from report.written_run import WrittenRun

from snakelm.report.charts import scores_chart
from snakelm.report.history import History
from snakelm.report.page import SECTIONS

MARKUP = "\"'><img src=x onerror=alert(1)></svg></title><script>$a^$ {{ 7*7 }} &amp;"
NAME = "a:b#c<img src=x>&\"'"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.sections, self._at = set(), [], {"": ""}, ""
        self.feed(html)
        self.html, self.text = html, "".join(self.sections.values())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "section":
            self._at = dict(attributes)["id"]
            self.sections[self._at] = ""

    def handle_data(self, data):
        self.sections[self._at] += re.sub(r"\s+", " ", data)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    run = WrittenRun(tmp_path_factory.mktemp("full"), NAME)
    write_full_run(run, MARKUP)
    return run.folder


@pytest.fixture(scope="module")
def pages(full):
    return [Page(path.read_text()) for path in (full.report, full.results.report)]


def test_the_slowest_rank_is_named_with_its_host(full, pages):
    slowest = json.loads(full.metrics.read_text())["train"]["slowest_rank"]
    assert slowest == {"rank": 2, "host": MARKUP, "seconds": 0.18, "median_seconds": 0.1}
    assert f"The slowest is rank 2 on {MARKUP}" in pages[0].sections["time"]


def test_the_verdict_comes_first_and_every_section_follows(full, pages):
    sections, metrics = pages[0].sections, json.loads(full.metrics.read_text())
    assert list(sections) == ["", *SECTIONS]
    for text in ("20.8%", "rated peak", "low confidence", "ROUGE-1 41.12", "target was reached"):
        assert text in sections[""]
    assert metrics["findings"][0]["title"] in sections[""]
    for finding in metrics["findings"]:
        for key in ("title", "evidence", "remedy"):
            assert finding[key].replace("`", "") in sections["findings"]
    assert len(metrics["answers"]) == 6
    for each in metrics["answers"]:
        assert each["question"] in sections["questions"]
        assert each["answer"].replace("`", "") in sections["questions"]


@pytest.mark.parametrize(
    ("section", "texts"),
    [
        ("loss", ["validation", "ROUGE-Lsum"]),
        ("throughput", ["p_core80.0", "p_train64.0", "e2e_time64.0 s", "HFU20.8%", "6N18.2%"]),
        ("throughput", ["Causal-halved19.4%", "212,902,871,040"]),
        ("time", ["Data 19.2%", "add up to 260 ms", "107 samples/s", "Most: rank 2, 180 ms"]),
        ("evaluation", ["5.000 0.413 10.8 16", "0.400 0.050 0.250 100", "900 tokens", "chance"]),
        ("experts", ["Layer 3: imbalance 50.0%", "Busiest expert1.50", "too short to tell"]),
        ("sweep", ["3.60×", "90.0%", "out of memory"]),
        ("matmuls", ["2.9%"]),  # 2 x 2 x 768 x 2304 FLOPs in 0.03 ms, of 8 TFLOP/s
        ("memory", ["4.00 GiB of 16.0 GiB"]),
    ],
)
def test_a_section_has_its_figures(pages, section, texts):
    assert [text for text in texts if text not in pages[0].sections[section]] == []


def test_markup_is_shown_as_text(pages):
    own, comparison = pages
    for section in ("", "findings", "evaluation", "time", "sweep"):
        assert MARKUP in own.sections[section]
    assert own.sections["samples"].count(MARKUP) == 5  # a prompt, its completion, and a pair's
    assert MARKUP in comparison.sections["training"] and MARKUP in comparison.sections["scores"]
    chart = Page(scores_chart(History(scores={1: {MARKUP: 1.0}})))
    assert MARKUP in chart.text
    for page in (*pages, chart):
        assert not page.tags & {"img", "script"}
        assert not [name for name, _ in page.attributes if name.startswith("on")]
    assert NAME in own.text
    assert NAME in comparison.text


def test_nothing_is_loaded_from_outside(full, pages):
    for page in pages:
        assert not page.tags & {"link", "iframe", "object", "embed", "image", "base"}
        assert not re.search(r"@import|url\((?!#)", page.html)
        assert not [name for name, _ in page.attributes if name.startswith("src")]
        for link in (value for name, value in page.attributes if name.endswith("href")):
            assert link.startswith("#") or full.results.root / unquote(link) == full.report


def test_losses_that_are_not_finite_are_counted(tmp_path):
    run = WrittenRun(tmp_path)
    run.start()
    run.steps(1, 3)
    run.steps(4, 5, loss=None)
    run.report()
    page = Page(run.folder.report.read_text())
    assert "not finite at 2 of 5 steps, first at step 4" in page.sections["loss"]
    assert not {"questions", "experts", "sweep", "memory", "samples"} & set(page.sections)
