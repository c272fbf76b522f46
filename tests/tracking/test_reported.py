import pytest
from report.full_run import SCORES, write_full_run
from tracking.stored import forwarder


def test_the_reports_figures_arrive_and_go_when_they_no_longer_hold(stored, run):
    write_full_run(run)
    forwarder(run).sync()

    data = stored.run("demo").data
    assert stored.steps("demo", "rougeL") == [0, 10, 20]
    assert data.metrics["rouge1"] == SCORES["rouge1"]
    assert data.metrics["e2e_time"] == pytest.approx(64)
    assert data.metrics["step_parts.data"] == pytest.approx(0.05)
    assert data.metrics["memory.share"] == 0.25
    assert data.metrics["sweep.1x4-b8.scaling_efficiency"] == pytest.approx(0.9)
    assert (data.metrics["data.tokens"], data.metrics["data.epochs"]) == (20_000, 3.25)
    assert data.metrics["data.bytes_per_token"] == 4.5
    assert (data.metrics["data.dropped_documents"], data.metrics["data.dropped.empty"]) == (9, 2)
    assert (data.metrics["data.lengths.p95"], data.tags["corpus.1"]) == (480, "The Congress")
    figures = [f"evaluation.task.piqa.acc{end}" for end in ("", ".standard_error", ".chance")]
    assert [data.metrics[key] for key in figures] == [0.4, 0.05, 0.25]
    assert data.metrics["evaluation.text.The_Congress.loss.examples"] == 16
    assert stored.values("demo", "curve.task.piqa.acc") == [0.25, 0.4]
    assert (data.metrics["experts.max_load"], data.metrics["experts.imbalance.3"]) == (1.5, 0.5)
    assert stored.values("demo", "max_expert_load") == [1.5] * 20
    assert "slow_loader" in data.tags["findings"]
    assert "Rank 2" in data.tags["finding.slow_rank"]
    assert (data.tags["slowest_rank"], data.tags["slowest_host"]) == ("2", "The Congress")
    assert data.metrics["node.The_Congress.power_watts"] == 150
    assert "20.8%" in data.tags["answer.band"]
    report = stored.run("report").info.run_id
    folders = (stored.client.list_artifacts(report, path) for path in (None, "comparison"))
    assert {artifact.path for folder in folders for artifact in folder} == {
        *("report.html", "metrics.json", "metrics.parquet", "steps.parquet"),
        *("comparison", "comparison/report.html", "comparison/metrics.parquet"),
    }

    run.start(resumed_from=20, layout="another")
    run.steps(21, 22, data_seconds=0.0)
    run.end()
    run.report()
    forwarder(run).sync()

    data = stored.run("demo").data
    assert stored.steps("demo", "curve.task.piqa.acc") == [0, 20]
    assert not {"finding.slow_rank", "finding.slow_loader"} & set(data.tags)
    assert data.metrics["sweep.1x4-b8.p_core"] == pytest.approx(float("nan"), nan_ok=True)
