import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers import refused, snakelm
from report.written_run import WrittenRun
from tracking.stored import forwarder, forwarding, wait_until

from snakelm.config.paths import STEPS
from snakelm.core.errors import UserError
from snakelm.report.summary import summarise


@pytest.mark.slow
def test_a_whole_run_arrives_once(stored, run):
    run.prepare_data()
    run.train(steps=300)
    run.finish()
    forwarder(run).sync()
    snakelm("sync")

    parent = stored.run("demo")
    assert stored.statuses("demo", *STEPS) == ["FINISHED"] * 9
    for step in STEPS:
        assert stored.run(step).data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert "duration_seconds" in stored.run(step).data.metrics
    assert stored.steps("demo") == stored.steps("pretrain", "lr") == list(range(1, 301))
    assert stored.steps("demo", "mfu") == [0]
    assert parent.data.metrics["mfu"] == pytest.approx(0.337, abs=5e-4)
    assert parent.data.metrics["val_loss"] == 5.5
    assert parent.data.params == {"model.layers": "12"}
    assert parent.data.tags["layout"].startswith("DP 4")
    assert stored.run("download").data.metrics["bytes"] == 1000
    artifacts = stored.client.list_artifacts(parent.info.run_id)
    assert {artifact.path for artifact in artifacts} == {"report.html", "metrics.json"}
    assert "`snakelm ui` prints a link" in summarise(run.folder)


def test_it_is_live_from_the_download_on_and_through_a_resume(stored, run):
    run.prepare_data()
    with forwarding(run):
        wait_until(lambda: stored.statuses("demo", "preprocess") == ["RUNNING", "FINISHED"])
        run.start()
        run.steps(1, 8)
        wait_until(lambda: len(stored.steps("pretrain")) == 8)
        assert stored.statuses("demo", "pretrain") == ["RUNNING"] * 2
        run.lose_steps_after(5)
        run.start(resumed_from=5)
        run.steps(6, 10)
        run.end(metrics={"loss": 1.0})
    assert stored.steps("demo") == stored.steps("pretrain") == list(range(1, 11))
    assert stored.statuses("demo", "pretrain", "download") == ["FINISHED"] * 3


def test_a_killed_run_is_closed_and_then_continued_by_another_forwarder(stored, run):
    with forwarding(run):
        run.start()
        run.steps(1, 8)
        run.emit("validation", after_step=8, val_loss=5.5, seconds=1.0)
    forwarder(run).sync()
    assert stored.statuses("demo", "pretrain") == ["KILLED"] * 2

    run.lose_steps_after(5)
    run.start(resumed_from=5, layout="DP 2")
    run.steps(6, 6, loss=99.0)
    run.steps(7, 8)
    run.emit("validation", after_step=8, val_loss=5.5, seconds=1.0)
    run.steps(9, 9, loss=None, grad_norm=None)
    forwarder(run).sync()
    assert stored.statuses("demo", "pretrain") == ["RUNNING"] * 2
    run.end()
    forwarder(run).sync()
    assert stored.steps("demo") == [1, 2, 3, 4, 5, 6, 6, 7, 8, 9]
    assert stored.steps("demo", "val_loss") == [8]
    assert stored.run("demo").data.tags["layout"] == "DP 2"


def test_a_failure_shows_until_it_is_mended(stored, run):
    run.start()
    run.end("failed", error="out of memory")
    forwarder(run).sync()
    assert stored.statuses("demo", "pretrain") == ["FAILED"] * 2
    assert stored.run("pretrain").data.tags["error"] == "out of memory"
    run.train()
    forwarder(run).sync()
    assert stored.statuses("demo", "pretrain") == ["FINISHED"] * 2
    assert "error" not in stored.run("pretrain").data.tags


def test_changed_and_awkward_parameters(stored, run):
    run.start({f"share {n}%": "x" * 10_000 for n in range(120)})
    for prompt in ("first", "second"):
        run.generate(prompt)
        forwarder(run).sync()
    assert len(stored.run("demo").data.params) == 120
    assert stored.run("inference").data.params["prompts"] == "['first']"
    assert stored.run("inference").data.tags["latest.prompts"] == "['second']"


def test_a_folder_trained_anew_is_a_new_run_and_a_moved_one_is_not(stored, run, tmp_path):
    run.train(steps=2)
    forwarder(run).sync()
    shutil.move(tmp_path / "results", tmp_path / "moved" / "results")
    forwarder(WrittenRun(tmp_path / "moved")).sync()
    assert len(stored.runs("demo")) == 1
    WrittenRun(tmp_path).train(steps=2)
    forwarder(run).sync()
    assert len(stored.runs("demo")) == 2
    run.lose_steps_after(0)
    run.start({"model.layers": 24})
    forwarder(run).sync()
    layers = sorted(parent.data.params["model.layers"] for parent in stored.runs("demo"))
    assert layers == ["12", "12", "24"]


def test_a_run_that_has_not_begun_costs_nothing(tmp_path):
    (tmp_path / "shared.jsonl").write_text('{"event": "start", "time": 1}\n')
    script = """
import sys, pathlib
from snakelm.config import RunFolder
from snakelm.tracking.forward import Forwarder
shared = {"download": pathlib.Path("shared.jsonl")}
forwarder = Forwarder({RunFolder(pathlib.Path("results/demo")): shared}, "snakelm")
forwarder.start()
forwarder.stop()
assert not {"mlflow", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["shared.jsonl"]


def test_a_dead_server_gives_one_warning_and_loses_nothing(stored, run, capsys):
    run.prepare_data()
    run.train()
    with socket.socket() as reserved:  # bound but not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        uri = f"http://me:secret@127.0.0.1:{reserved.getsockname()[1]}"
        began = time.monotonic()
        with forwarding(run, uri=uri):
            wait_until(run.folder.events("preprocess").exists)
        assert time.monotonic() - began < 15
        with pytest.raises(UserError, match=r"Connection refused.*tracking\.uri"):
            forwarder(run, uri=uri).sync()
    warnings = capsys.readouterr().err
    assert warnings.count("warning") == warnings.count("snakelm sync") == 1
    assert "secret" not in warnings
    forwarder(run).sync()
    assert stored.statuses("demo", "download") == ["FINISHED"] * 2


def test_a_deleted_experiment_is_named(stored, run):
    run.train()
    stored.client.delete_experiment(stored.client.create_experiment("snakelm"))
    with pytest.raises(UserError, match="the experiment snakelm was deleted"):
        forwarder(run).sync()


def test_the_commands_say_what_is_missing(tmp_path):
    assert "no runs under results/" in refused("sync", cwd=tmp_path)
    assert "results/typo has no events" in refused("sync", "results/typo", cwd=tmp_path)
    assert "mlflow.db" in refused("ui", cwd=tmp_path)


def test_the_ui_refuses_a_port_in_use(stored):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refused("ui", "--port", taken.getsockname()[1])
