"""Real runs leave their step times, and later plans use them and name them."""

import json
import shutil
from pathlib import Path
from statistics import median

import pytest
from plan.test_command import text
from tiny import events

from snakelm.checkpoint.sizing import find_run_file
from snakelm.config import RunFolder, load_run
from snakelm.data.store import DataStore
from snakelm.hardware.best_ceilings import CEILINGS_FOLDER, Ceiling, keep_best
from snakelm.hardware.card import processor_name
from snakelm.hardware.cores import usable_cores
from snakelm.plan.machine import find_machine
from snakelm.plan.planner import plan_run
from snakelm.plan.schema import PlannedParts
from snakelm.plan.search import search
from snakelm.plan.step_times import STEP_TIMES_FOLDER, StepTimes, read_step_times
from snakelm.steps.timing import keep_step_times

STORE = DataStore(Path("data"))
KEPT = STORE.root / STEP_TIMES_FOLDER


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gpt2(*overrides):
    chosen = ("train.precision=fp16", "train.attention=plain", "model.vocab_size=50257")
    return load_run(find_run_file("gpt2"), [*chosen, *overrides])


def planned(run, device="Z100"):
    return plan_run(run, find_machine(device).with_earlier_runs(STORE))


def measure(name, run, started=1.0, disturbance=None, **factors):
    """As if each part of that run had taken so many times its prediction."""
    plan = plan_run(run, find_machine("Z100"))
    parts = PlannedParts(**{p: s * factors.get(p, 1) for p, s in plan.training.step_parts})
    times = StepTimes(
        folder=str(Path("results", name).absolute()),
        started=started,
        device_name="Z100",
        cores=None,
        hosts=plan.training.nodes,
        parameters=plan.parameters,
        settings=run.model_dump(mode="json", include={"model", "data", "train", "parallel"}),
        steps=10,
        seconds=parts.seconds,
        parts=parts,
        disturbance=disturbance,
    )
    times.keep(KEPT)
    return times


def test_a_repetition_is_planned_as_it_was_measured():
    times = measure("first", gpt2(), compute=1.5, communication=3)
    assert dict(planned(gpt2()).training.step_parts) == pytest.approx(dict(times.parts))
    said = text("gpt2 --device Z100")
    assert "compute x 1.5" in said and "from results/first (100%)" in said
    assert "results/first" not in text("gpt2 --device Z100 --uncalibrated")


def test_less_carries_over_to_a_less_similar_model():
    measure("first", gpt2(), compute=2)
    factors = []
    for times in (1, 2, 4):
        sizes = (f"model.hidden_size={384 * times}", f"model.ffn_size={1536 * times}")
        factors.append(planned(gpt2(*sizes)).training.corrections[0].factor)
    assert factors[0] == pytest.approx(2) and factors[0] > factors[1] > factors[2] > 1
    assert not planned(load_run(find_run_file("gpt2_13b"), [])).training.corrections


def test_other_devices_and_precisions_are_not_corrected():
    measure("first", gpt2(), compute=2)
    assert not planned(gpt2(), "Z100L").training.corrections
    assert not planned(gpt2("train.precision=fp32")).training.corrections


def test_the_point_of_a_sweep_with_the_same_settings_counts_most():
    for size, factor in ((1, 2.0), (4, 1.2)):
        measure(f"gpt2/sweep/b{size}", gpt2(f"train.micro_batch_size={size}"), compute=factor)
    compute = planned(gpt2("train.micro_batch_size=4")).training.corrections[0]
    assert [run.name for run in compute.runs] == ["results/gpt2/sweep/b4"]
    assert compute.factor == pytest.approx(1.2)


def test_traffic_within_a_node_says_nothing_of_the_network():
    measure("first", gpt2(), compute=2, communication=5)
    two_nodes = planned(gpt2("parallel.data=8", "train.global_batch_size=32")).training
    assert {each.part for each in two_nodes.corrections} == {"compute", "optimizer"}


def test_a_search_is_corrected_too():
    measure("first", gpt2(), compute=2)
    plain, corrected = (
        search(gpt2(), machine, limit=1).choices[0].training
        for machine in (find_machine("Z100"), find_machine("Z100").with_earlier_runs(STORE))
    )
    assert corrected.timed_runs == ["results/first"]
    assert corrected.step_parts.compute > 1.5 * plain.step_parts.compute


def test_a_disturbed_run_is_left_out_and_replaces_no_quiet_one():
    measure("busy", gpt2(), disturbance="its steps were unsteady", compute=9)
    plan = planned(gpt2())
    assert not plan.training.corrections
    assert "Left out: the steps of results/busy, since its steps were unsteady." in plan.assumptions
    measure("busy", gpt2(), started=2, compute=2)
    measure("busy", gpt2(), started=3, disturbance="its steps were unsteady", compute=9)
    assert planned(gpt2()).training.corrections[0].factor == pytest.approx(2)


@pytest.mark.parametrize("change", [{"version": 99}, {"seconds": 0}, {"settings": {"model": 1}}])
def test_a_record_that_cannot_be_used_stops_no_plan(change):
    measure("first", gpt2(), compute=2)
    (file,) = KEPT.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    (KEPT / "cut.json").write_text("{")
    assert not planned(gpt2()).training.corrections


def test_a_real_runs_events_become_its_step_times(tiny, unbroken):
    run, folder = tiny.run(), RunFolder(Path(shutil.copytree(unbroken, "results/real")))
    (start,) = events(folder.root, "start")
    keep_step_times(run, folder, STORE, since=start["time"] + 1)
    assert not KEPT.exists()
    keep_step_times(run, folder, STORE, since=0)
    (times,) = read_step_times(KEPT)
    timed = [step for step in events(folder.root, "step") if not step.get("warmup")]
    assert times.seconds == median(step["compute_seconds"] for step in timed)
    assert (times.name, times.run.parallel) == ("results/real", run.parallel)

    times.model_copy(update={"disturbance": None}).keep(KEPT)  # tests share their cores
    plan = planned(times.run, "cpu").training
    assert plan.step_seconds == pytest.approx(times.seconds) and not plan.is_guess
    assert plan_run(times.run, find_machine("cpu")).training.is_guess


def test_a_cpu_is_planned_with_its_ceiling_and_the_cores_of_its_newest_run(monkeypatch):
    run = gpt2("train.precision=fp32")
    for started, cores in enumerate((7, 5)):
        times = measure(f"on{cores}", run, started)
        times.model_copy(update={"device_name": processor_name(), "cores": cores}).keep(KEPT)
    ceiling = Ceiling(
        device_name=processor_name(), threads=usable_cores(), kind="fp32", per_second=4e11
    )
    keep_best(STORE.root / CEILINGS_FOLDER, ceiling)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Snakemake sets it for the report
    plan = planned(run, "cpu")
    assert plan.training.timed_runs == ["results/on5"] and "5 core(s)" in plan.assumptions[-1]
    assert plan.training.peak_flops == 4e11 / run.parallel.ranks
