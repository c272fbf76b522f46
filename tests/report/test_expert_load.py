"""The report of a model with experts, from events written by hand and from real routers."""

import json
from dataclasses import replace

import faults
import numpy as np
import pyarrow.parquet as pq
import pytest
from report.test_findings import RATE, STEP, statuses, words
from report.test_pages import Page
from report.written_run import GPT2_FLOPS, RUN, WrittenRun
from tiny import curve

from snakelm.config import RunFolder, dump_run, load_run, parse_run
from snakelm.report.experts import imbalance
from snakelm.report.metrics import compute_metrics
from snakelm.report.page import render_page
from snakelm.report.results import read_results
from snakelm.train.journal import _mark_lost_steps

MIXTURE = {"family": "llama", "experts": 8}
MOE = parse_run({"model": MIXTURE | {"layers": 2, "hidden_size": 64, "heads": 4}, "data": RUN.data})
EVEN, ON_TWO = [1000] * 8, [0, 0, 0, 0, 0, 3000, 0, 5000]
EP = {"parallel.expert": 4}
# Half of the FLOPs are those of the experts.
BASIS = {"expert_flops": GPT2_FLOPS // 12, "stage_expert_layers": [[0, 1]]}
ROUTED = {"balance_loss": 1.0, "max_expert_load": 1.2}


@pytest.fixture
def run(tmp_path):
    run = WrittenRun(tmp_path)
    run.folder.config.write_text(dump_run(MOE))
    return run


def save(run, step, load, steps=20, per_token=2):
    layers = list(range(len(load)))
    run.emit("experts", after_step=step, steps=steps, per_token=per_token, layers=layers, load=load)


def metrics_of(run, used=MOE):
    return compute_metrics(replace(read_results(MOE, run.folder), run=used))


def trained(run, load, steps=60, per_token=2, tags=None, used=MOE, **measured):
    run.start(**tags or {})
    run.measured_steps(steps, RATE, basis=BASIS, **ROUTED | measured)
    save(run, steps, load, per_token=per_token)
    run.record_training(steps)
    return metrics_of(run, used)


@pytest.mark.parametrize(("count", "k"), [(2, 1), (8, 1), (8, 2), (8, 6), (128, 8)])
def test_imbalance_means_the_same_for_any_number_of_experts(count, k):
    """It is the share of tokens that always choose the same experts, if the rest are even."""
    for stuck in (0, 30, 100):
        load = [(100 - stuck) * k + (stuck * count if each < k else 0) for each in range(count)]
        assert imbalance(load, k) == pytest.approx(stuck / 100)


def test_a_router_without_a_choice_or_without_tokens_is_even():
    assert imbalance([5, 5], 2) == imbalance([0] * 8, 2) == 0


def test_a_collapsed_router_is_named_with_its_experts(run):
    metrics = trained(run, [EVEN, ON_TWO])
    assert (metrics.experts.imbalance, metrics.experts.idle_experts) == ([0, 1], 6)
    (found,) = words(metrics).values()
    assert found.startswith(
        "The router has collapsed in layer 1. In layer 1, 100.0% of the load is on experts 7 and "
        "5, where 25.0% would be even, and none on experts 0, 1, 2, 3, 4 and 6."
    )
    assert "Raise train.balance_loss from 0.04 to 0.12" in found


@pytest.mark.parametrize(
    ("load", "steps", "warmup"), [(ON_TWO, 30, 0), (ON_TWO, 60, 100), ([80, 80] + [0] * 6, 60, 0)]
)
def test_a_short_run_is_not_judged(run, load, steps, warmup):
    metrics = trained(run, [load], steps, used=MOE.replace(train={"warmup_steps": warmup}))
    assert (metrics.experts.max_imbalance, metrics.experts.collapsed_layers) == (1, None)
    assert not metrics.findings


def test_the_load_is_that_of_the_last_steps_that_were_kept(run):
    run.start()
    run.steps(1, 70, **ROUTED)
    for step, load in ((55, ON_TWO), (60, EVEN), (70, ON_TWO)):
        save(run, step, [load])
    _mark_lost_steps(run.folder.events("pretrain"), 60)
    run.start(resumed_from=60)
    run.steps(61, 61, skipped=True)
    run.steps(62, 63, balance_loss=1.5, max_expert_load=2.0)
    for step in (62, 63):
        save(run, step, [[50 * (step - 61)] * 8], steps=step - 61)
    run.record_training(63)
    run.report(MOE)
    experts = json.loads(run.folder.metrics.read_text())["experts"]
    assert (experts["after_step"], experts["steps"], experts["load"]) == (63, 22, [[1100] * 8])
    assert pq.read_table(run.folder.metrics_table)["experts.load"].to_pylist() == [[[1100] * 8]]
    steps = pq.read_table(run.folder.steps_table).to_pydict()
    assert steps["max_expert_load"][59:] == [1.2, None, 2.0, 2.0]
    assert "max_rank_load" not in steps
    assert "none has reached that" in Page(run.folder.report.read_text()).sections["experts"]


def test_a_large_mixture_gives_a_short_finding_and_a_small_page(run):
    random = np.random.default_rng(0)
    load = random.multinomial(10**6, random.dirichlet([2] * 128, 48))  # as uneven as trained ones
    load[20:30, 16:] = 0
    metrics = trained(run, load.tolist(), per_token=8)
    found = words(metrics)["collapsed_router"]
    assert "in layers 20, 21, 22, 23, 24, 25, 26 and 3 more" in found
    assert len(found) < 1000
    page = render_page(read_results(MOE, run.folder), metrics)
    assert page.count("<i class=l") == 48 * 128
    assert len(page) < 250_000


WAITING = {"parts": {"communication": 0.3}, "tags": EP}
LAGGING = WAITING | {"rank_seconds": [0.06, 0.06, 0.12, 0.06]}
ON_RANK_2 = [500, 500, 500, 500, 2500, 2500, 500, 500]


@pytest.mark.parametrize(
    ("load", "planted", "kind", "text"),
    [
        (ON_RANK_2, LAGGING | {"max_rank_load": 2.5}, "uneven_experts", "So rank 2 works 120 ms"),
        (EVEN, LAGGING | {"max_rank_load": 1.02}, "slow_rank", "rank 2 on node0"),
        # Another rank is the busiest in each step.
        (EVEN, WAITING | {"max_rank_load": 1.5}, "uneven_experts", "20.4 ms of a 126 ms step"),
        (EVEN, WAITING | {"max_rank_load": 1.02}, "communication", "Lower parallel.expert"),
    ],
)
def test_uneven_load_is_told_from_a_slow_node_and_a_slow_network(run, load, planted, kind, text):
    metrics = trained(run, [load, load], **planted)
    assert list(words(metrics)) == [kind]
    assert text in words(metrics)[kind]
    assert (statuses(metrics)["sharing"] == "attention") == (kind == "slow_rank")


def test_a_slow_node_is_still_named_beside_busy_experts_elsewhere(run):
    planted = WAITING | {"rank_seconds": [0.12, 0.04, 0.08, 0.04], "max_rank_load": 2.5}
    found = words(trained(run, [ON_RANK_2] * 2, **planted))
    assert found["slow_rank"].startswith("Rank 0 is slow. ")
    assert "uneven_experts" in found


@pytest.mark.parametrize(("busiest", "kind"), [(2.0, "uneven_experts"), (1.0, "unsteady_steps")])
def test_steps_that_follow_the_load_are_no_sign_of_a_shared_machine(run, busiest, kind):
    trained(run, [EVEN] * 2, tags=EP, max_rank_load=1.0)
    parts = {"data": 0, "compute": STEP, "communication": STEP / 2, "pipeline_idle": 0}
    run.steps(31, 60, RATE / 1.5, parts=parts | {"optimizer": 0}, max_rank_load=busiest)
    assert set(words(metrics_of(run))) - {"communication"} == {kind}


def test_advice_under_context_parallelism(run):
    tags = {"parallel.data": 1, "parallel.context": 4, "hosts": 2}
    run.start(**tags)
    run.measured_steps(10, 30, parts={"communication": 0.4})
    run.record_training(10)
    found = words(metrics_of(run))
    assert "4 x 256 = 1024 tokens on each of 4 context-parallel ranks" in found["tiny_batch"]
    for text in ("Lower parallel.context", "exchanges of gradients", "a node's 2 ranks"):
        assert text in found["communication"]


def really_trained(tiny, out, **sections):
    recipe = {"steps": 50, "micro_batch_size": None, "eval_batches": 0, "lr": 1e-3}
    tiny.train(out, model=MIXTURE, train=recipe, **sections)
    folder = RunFolder(out)
    return compute_metrics(read_results(load_run(folder.config), folder))


@pytest.mark.slow
def test_a_real_router_is_left_alone(tiny, out):
    metrics = really_trained(tiny, out)
    assert metrics.experts.collapsed_layers == []
    assert [sum(layer) for layer in metrics.experts.load] == [20 * 8 * 16 * 2] * 2
    model, expert = metrics.model, 3 * 32 * load_run(out / "config.yaml").model.ffn_size
    assert model.parameters - model.active_parameters == 2 * 6 * expert
    assert model.flops_per_sample_6n == 6 * model.active_parameters * 16


@pytest.mark.slow
def test_a_planted_router_collapses_onto_one_of_two_ranks(tiny, out):
    with faults.planted(faults.collapse_routers, [1], rank=None):
        metrics = really_trained(tiny, out, parallel={"data": 2, "expert": 2})
    found = words(metrics)["collapsed_router"]
    assert "in layers 0 and 1" in found
    assert "100.0% of the load is on experts 0 and 1" in found
    assert curve(out, "max_rank_load") == [2] * 50
    assert metrics.experts.estimated_wait_share > 0
