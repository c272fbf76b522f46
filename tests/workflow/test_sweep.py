"""A sweep through the real workflow, and the points that are refused before it starts."""

import re
import sys

import pytest
from tiny import events
from working_folder import Folder, show_accelerators

from snakelm.checkpoint.sizing import find_run_file
from snakelm.config import RunFolder, load_run
from snakelm.config.points import sweep_points
from snakelm.core.errors import UserError
from snakelm.report.sweep import (
    PointOutcome,
    current_outcome,
    describe_sweep,
    point_settings,
    read_sweep,
)
from snakelm.workflow.sweeps import check_fits_here, record_lack_of_memory, write_config

FILE, TABLE = "config/runs/mine.yaml", "results/mine/sweep.json"


def points(*overrides, name="gpt2"):
    return sweep_points(load_run(find_run_file(name), overrides))


def test_each_device_keeps_its_batch_in_every_layout():
    found = points("sweep={layouts: [4x4, 6x8], batch_sizes: [2, 1]}", name="gpt2_13b")
    assert [point.name for point in found] == ["4x4-b2", "6x8-b2", "4x4-b1", "6x8-b1"]
    assert [point.run.parallel.data for point in found] == [1, 3, 1, 3]
    assert [point.run.train.global_batch_size for point in found] == [8, 24, 4, 12]


def test_without_layouts_the_runs_own_is_used():
    (point,) = points("sweep={batch_sizes: [16]}")
    assert (point.name, point.shape, point.run.train.global_batch_size) == ("b16", None, 64)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("{layouts: [2x8, 1x8]}", "1x8 cannot hold whole replicas"),
        ("{layouts: [8x2]}", "8x2 cannot hold whole replicas"),
        ("{layouts: [2*8]}", r"write '2\*8' as nodes x devices"),
        ("{layouts: [8]}", "write 8 as nodes x devices"),
        ("{batch_sizes: [2, 2]}", "batch_sizes has 2 twice"),
        ("{steps: 5}", "list layouts"),
    ],
)
def test_a_point_that_cannot_work_is_named(sweep, message):
    with pytest.raises(UserError, match=message):
        points(f"sweep={sweep}", name="gpt2_13b")


def test_one_machine_does_not_pose_as_two_nodes_or_as_more_devices(tmp_path, monkeypatch):
    show_accelerators(tmp_path, monkeypatch, 2)
    fits, wide, spread = points("sweep={layouts: [1x2, 1x4, 2x1]}")
    check_fits_here("gpt2", fits)
    with pytest.raises(UserError, match="1x4-b4 of gpt2 needs 4 devices, and this machine has 2"):
        check_fits_here("gpt2", wide)
    with pytest.raises(UserError, match="2x1-b4 of gpt2 needs 2 nodes"):
        check_fits_here("gpt2", spread)


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ("train.steps=7", False),
        ("train.lr=0.1", False),
        ("sweep.layouts=[1x2, 1x4]", False),
        ("sweep.steps=9", True),
        ("train.precision=fp32", True),
        ("model.layers=2", True),
    ],
)
def test_only_what_bears_on_speed_has_a_point_measured_again(change, matters):
    before, after = (points("sweep.layouts=[1x2]", *more)[0].run for more in ([], [change]))
    assert (point_settings(before) != point_settings(after)) == matters


def test_a_point_from_before_context_parallelism_stands_only_for_none(tmp_path):
    (before,), (after,) = (points("sweep.batch_sizes=[4]", f"parallel.context={n}") for n in (1, 2))
    settings, folder = point_settings(before.run), RunFolder(tmp_path)
    del settings["parallel.context"]
    PointOutcome(settings=settings).write(before.folder(folder).outcome)
    assert current_outcome(folder, before)
    assert current_outcome(folder, after) is None


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "out of memory"),
        ("srun: error: node3: task 5: Out Of Memory", "out of memory"),
        ("error: cannot read corpus.bin: Permission denied", "not run"),
        (
            "error: rank 0 was killed by SIGKILL. The system does that when memory runs out.",
            "not run",
        ),
    ],
)
def test_only_a_lack_of_memory_is_a_result(tmp_path, line, status):
    folder, run = RunFolder(tmp_path), load_run(find_run_file("gpt2"), ["sweep.layouts=[2x4]"])
    (point,) = sweep_points(run)
    write_config(folder, point)
    (tmp_path / "log").write_text(f"Training\n{line}\n")
    assert record_lack_of_memory(point.folder(folder), tmp_path / "log") == (status != "not run")
    sweep = read_sweep(folder, run)
    assert [(row.layout, row.status, row.p_core) for row in sweep.rows] == [("2x4", status, None)]
    assert f"2x4-b4, {status}" in describe_sweep(sweep)


def test_a_kill_counts_when_the_kernel_says_it_was_for_memory(tmp_path):
    folder, (point,) = RunFolder(tmp_path), points("sweep.layouts=[2x4]")
    write_config(folder, point)
    (tmp_path / "log").write_text("error: rank 0 was killed by SIGKILL.\n")
    assert record_lack_of_memory(point.folder(folder), tmp_path / "log", kernel_killed=True)
    assert "kernel" in current_outcome(folder, point).out_of_memory


def jobs(folder):
    """The points and other rules that the last call ran, or would."""
    points = re.findall(r"wildcards: .*point=(\S+)", folder.account)
    return set(folder.rules()) - {"sweep_point"} | set(points)


@pytest.mark.slow
def test_a_sweep_alone_and_then_with_other_lists(tiny, tmp_path):
    from mlflow import MlflowClient

    # Under this limit, a batch of 2048 fails at one allocation of 17 GB. No memory is touched.
    folder = Folder(tmp_path / "work", None, ["prlimit", f"--data={8 * 2**30}", sys.executable])
    model = {"layers": 1, "hidden_size": 8, "heads": 1, "ffn_size": 2**16, "seq_length": 32}
    run = tiny.run(model=model, train={"global_batch_size": 2}).model_dump()

    def ask(*arguments, **sweep):
        folder.write(FILE, run | {"sweep": {"steps": 4, **sweep}})
        return folder.snakemake(*arguments)

    output = ask(TABLE, layouts=["1x1", "1x2"])
    assert jobs(folder) == {"tokenizer", "1x1-b2", "1x2-b2", "sweep"}
    assert "p_core" in output.rpartition("Sweep of mine")[2]
    one, two = folder.read_json(TABLE)["rows"]
    assert [(row["devices"], row["global_batch_size"]) for row in (one, two)] == [(1, 2), (2, 4)]
    assert one["scaling_efficiency"] == 1
    assert two["scaling_efficiency"] == pytest.approx(two["p_core"] / (2 * one["p_core"]))
    assert two["mfu"] / one["mfu"] == pytest.approx(two["speedup"])  # the same cores
    results = folder.root / "results/mine"
    for row in (one, two):
        (start,) = events(results / "sweep" / row["name"], "start")
        assert start["tags"]["ranks"] == row["devices"]
        assert row["p_core"] >= row["p_train"] >= row["p_whole"] > 0
        assert row["e2e_time"] > 0 and row["memory_bytes"] > 0
    assert not [*results.rglob("checkpoints/*"), *results.rglob("trained.json")]

    client = MlflowClient(f"sqlite:///{folder.root}/mlflow.db")
    stored = client.search_runs([client.get_experiment_by_name("snakelm").experiment_id])
    (parent,) = (each for each in stored if each.info.run_name == "mine/1x2-b2")
    assert len(client.get_metric_history(parent.info.run_id, "samples_per_second")) == 4
    assert parent.data.metrics["mfu"] == two["mfu"]

    output = ask(TABLE, layouts=["1x1"], batch_sizes=[2048, 2])
    assert jobs(folder) == {"1x1-b2048", "sweep"}
    assert re.search("^sweep_point 1x1-b2048 .*It ran out of memory", output, re.MULTILINE)
    large, kept = folder.read_json(TABLE)["rows"]
    assert (large["status"], large["p_core"]) == ("out of memory", None)
    assert (kept["status"], kept["p_core"]) == ("measured", one["p_core"])

    ask("-n", "results/mine/metrics.json", layouts=["1x2"])
    assert {"sweep", "pretrain", "report"} <= jobs(folder)
    assert "1x2-b2" not in jobs(folder)

    folder.write(FILE, run | {"sweep": {"steps": 4, "layouts": ["1x2", "2x1"]}})
    assert "needs 2 nodes" in folder.snakemake(TABLE, status=1)
    folder.snakemake("results/mine/metrics.json", "--until", "sweep")
    measured, unplaced = folder.read_json(TABLE)["rows"]
    assert (measured["status"], unplaced["status"]) == ("measured", "not run")
    assert "needs 2 nodes, and this is one machine" in unplaced["problem"]
    folder.snakemake("-n", "results/mine/metrics.json")
    assert "sweep" not in jobs(folder)
    assert "needs 2 nodes" in folder.snakemake(TABLE, status=1)
