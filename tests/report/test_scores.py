"""Which runs' scores are set beside each other, and when a difference is noise."""

import math

import numpy as np
import pyarrow.parquet as pq
import pytest
from report.full_run import write_scores
from report.test_pages import Page
from report.written_run import RUN, WrittenRun
from scipy import stats

from snakelm.evaluate.loss import Ratio
from snakelm.evaluate.record import RunScore
from snakelm.report.schema import Metrics
from snakelm.report.scores import compare_scores, noise


def reported(root, name, text="news", run=RUN, scored_step=10, **figures):
    written = WrittenRun(root, name)
    written.record_training(10)
    write_scores(written, text, scored_step, **figures)
    written.report(run)
    return written.folder


@pytest.mark.slow
def test_only_like_is_compared_with_like(tmp_path):
    folders = [
        reported(tmp_path, "a"),
        reported(tmp_path, "b", "the same news", loss=5.03, accuracy=0.45),
        reported(tmp_path, "c", loss=4.9, accuracy=0.7, residuals=(-0.1, 0.1) * 8, basis="other"),
    ]
    found = compare_scores([Metrics.read(folder.metrics) for folder in folders])
    verdicts = {g[0].score.metric: [(each.run, each.verdict) for each in g] for g in found.groups}
    assert verdicts == {
        # It is a tenth of either's standard error, but the same on every document.
        "loss": [("a", "best"), ("b", "worse")],
        "bits_per_byte": [("c", "best"), ("a", "within the noise"), ("b", "within the noise")],
        "acc": [("c", "best"), ("b", "worse"), ("a", "worse")],
    }
    results = folders[0].results
    shown = Page(results.report.read_text()).sections["scores"]
    assert "news = the same news" in shown and shown.count("within the noise") == 2
    scores = pq.read_table(results.metrics_table)["evaluation.scores"][2].as_py()
    assert (scores[-1]["value"], scores[-1]["standard_error"]) == (0.7, 0.05)


@pytest.mark.parametrize("documents", [2, 4, 6, 30])
def test_the_noise_on_a_text_is_that_of_a_paired_t_test(documents):
    random = np.random.default_rng(documents)
    losses = random.normal(5, 1, documents) + random.normal(0, 0.05, (2, documents))
    scores = []
    for own in losses:
        ratio = Ratio()
        for loss in own:
            ratio.add(100 * loss, 100)
        assert math.isclose(ratio.value, own.mean())
        scores.append(RunScore.model_construct(residuals=ratio.residuals()))
    interval = stats.ttest_rel(*losses).confidence_interval()
    assert noise(*scores) == pytest.approx((interval.high - interval.low) / 2, rel=0.01)


def test_scores_that_no_longer_hold_are_left_out(tmp_path):
    assert Metrics.read(reported(tmp_path, "further", scored_step=5).metrics).evaluation is None
    folder = reported(tmp_path, "none", run=RUN.replace(data={"split": "9,1"}))
    assert Metrics.read(folder.metrics).evaluation is None
    assert "data.split sets no test share aside" in Page(folder.report.read_text()).text
