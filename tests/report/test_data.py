"""The summary of a run's data, on the page, in metrics.json, in Parquet and for MLflow."""

import json

import pyarrow.parquet as pq
import pytest
from report.full_run import write_corpora
from report.test_pages import MARKUP, Page
from report.written_run import RUN, WrittenRun

from snakelm.config import parse_run
from snakelm.tracking.reported import report_figures, report_tags


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    run = WrittenRun(tmp_path_factory.mktemp("blend"))
    run.record_training(10)
    write_corpora(run, MARKUP, foreign=True)
    parts = [{"weight": 3, "source": "https://me:hush@example.org/a"}, {"weight": 1, "prefix": "p"}]
    run.report(parse_run({"model": RUN.model.model_dump(), "data": {"blend": parts}}))
    return run.folder


def test_a_blends_whole_claims_only_what_is_known_of_every_part(blend):
    data = json.loads(blend.metrics.read_text())["data"]
    own, foreign = data.pop("corpora")
    assert data == {
        "documents": 110,
        "tokens": 24_000,
        "bytes_per_token": None,
        "dropped_documents": None,
        "replaced_surrogates": None,
        "epochs": 6.5,
    }
    assert (own["dropped"], foreign["dropped"]) == ({"empty": 2, MARKUP: 7}, None)


def test_the_page_shows_each_data_set_as_text(blend):
    page = Page(blend.report.read_text())
    text = page.sections["data"]
    assert f"{MARKUP}75.0% of the samples" in text
    assert f"Dropped: {MARKUP}7" in text and "Dropped: empty2" in text
    assert "Bytes per token4.50" in text and "Droppednot known" in text
    assert "Share from step 650.0%" in text
    assert ("title", "256 to 511 tokens: 30") in page.attributes
    assert not page.tags & {"img", "script"}
    assert "hush" not in page.html


def test_the_page_shows_what_cleaning_dropped_and_what_leaks(blend):
    sections = Page(blend.report.read_text()).sections
    assert f"Document 9{MARKUP} Copy of 2{MARKUP}" in sections["cleaning"]
    assert f"{MARKUP}7 6.4%" in sections["cleaning"]
    leak = f"3 of 4 validation documents (a sample of 8) of {MARKUP} also occur in the training"
    assert leak in sections["data"] and "50.0% of that share was compared" in sections["data"]
    assert "test documents" not in sections["data"]


def test_parquet_keeps_the_data_sets_typed(blend):
    for path in (blend.metrics_table, blend.results.metrics_table):
        (row,) = (row for row in pq.read_table(path).to_pylist() if row["mode"] == "measured")
        own, foreign = row["data.corpora"]
        assert (row["data.tokens"], own["lengths"]["median"]) == (24_000, 180)
        assert foreign["stages"][1] == {"from_step": 6, "weight": 0.5}
        assert (dict(own["dropped"]), foreign["dropped"]) == ({"empty": 2, MARKUP: 7}, None)


def test_mlflow_gets_a_blends_parts_by_number(blend):
    results = json.loads(blend.metrics.read_text())
    figures = report_figures(results, ["data.3.tokens"])
    assert (figures["data.1.weight"], figures["data.2.epochs"]) == (0.75, 6.5)
    assert (figures["data.1.dropped.empty"], figures["data.3.tokens"]) == (2, None)
    assert report_tags(results, [])["corpus.1"] == MARKUP
