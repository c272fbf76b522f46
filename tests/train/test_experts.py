"""Experts in one process. Their layouts are in test_expert_and_context_layouts.py."""

import faults
import pytest
from tiny import assert_equivalent, assert_identical, curve, events

from snakelm.core.errors import UserError
from snakelm.train.twin import compare_on_this_rank
from snakelm.train.verify import twin_of

MOE = {"family": "llama", "experts": 8}
SHORT = {"steps": 6, "eval_batches": 0}


@pytest.mark.slow
def test_the_micro_batch_changes_nothing_and_resuming_is_exact(tiny, tmp_path):
    def train(name, size):
        recipe = SHORT | {"balance_loss": 1.0, "micro_batch_size": size}
        return tiny.train(tmp_path / name, model=MOE, train=recipe)

    train("whole", 8)
    train("parts", 2)
    assert_equivalent(tmp_path / "parts", tmp_path / "whole")
    with faults.planted(faults.ask_to_stop, [3]):
        assert train("resumed", 8) is None
    train("resumed", 8)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")

    (event,) = events(tmp_path / "parts", "experts")
    assert (event["after_step"], event["steps"], event["layers"]) == (6, 6, [0, 1])
    assert [sum(layer) for layer in event["load"]] == [6 * 8 * 16 * 2] * 2  # no token is dropped


@pytest.mark.slow
def test_the_balancing_loss_evens_the_load(tiny, tmp_path):
    def unevenness(coefficient):
        recipe = {"steps": 60, "micro_batch_size": 8, "balance_loss": coefficient}
        tiny.train(out := tmp_path / str(coefficient), model=MOE, train=recipe)
        return sum(curve(out, "max_expert_load")[-10:]) / 10 - 1

    assert unevenness(0.1) < 0.5 * unevenness(0.0)


@pytest.mark.slow
def test_a_step_that_overflows_leaves_the_balancing_as_it_was(tiny, out):
    with faults.planted(faults.overflow, [6]):
        tiny.train(out, model=MOE, train=SHORT | {"precision": "fp16", "initial_loss_scale": 64})
    assert ["balance_loss" in step for step in events(out, "step")] == [True] * 5 + [False]
    assert events(out, "experts")[0]["steps"] == 5


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"experts": 4}}, "experts is for family llama"),
        ({"model": {"family": "llama", "shared_experts": 1}}, "shared_experts is for a model with"),
        ({"model": MOE | {"experts_per_token": 9}}, r"experts_per_token \(9\) is above"),
        ({"model": MOE | {"dense_layers": [2]}}, "since they count from 0"),
        ({"model": MOE | {"dense_layers": [1, 0]}}, "leaves no layer for the experts"),
        ({"model": MOE | {"mlp_bias": True}}, "experts have no biases"),
        ({"model": MOE | {"num_local_experts": 8}}, "Here it is model.experts"),
        ({"train": {"balance_loss": 0.1}}, "balance_loss is for a model with experts"),
        ({"parallel": {"data": 2, "expert": 2}}, "parallel.expert is for a model with experts"),
        ({"model": MOE | {"experts_per_token": 1}}, "router could not learn"),
        ({"parallel": {"context": 3}}, "Set parallel.context to one of 1, 2, 4"),
        ({"model": MOE, "parallel": {"expert": 2}}, r"expert \(2\) must divide data \(1\)"),
        ({"model": MOE | {"experts": 3}, "parallel": {"data": 2, "expert": 2}}, r"experts \(3\)"),
        (
            {"model": MOE | {"expert_ffn_size": 9}, "parallel": {"tensor": 2}},
            r"expert_ffn_size \(9\) is not divisible",
        ),
        ({"parallel": {"context": 4, "tensor": 2}}, r"heads \(4\) is not divisible by"),
        ({"model": {"seq_length": 15}, "parallel": {"context": 2}}, r"seq_length \(15\) is not"),
        ({"model": {"family": "t5"}, "parallel": {"context": 2}}, "context is for decoders"),
    ],
)
def test_mistakes_are_refused_by_name(tiny, sections, message):
    with pytest.raises(UserError, match=message):
        tiny.run(**sections)


def test_rounding_does_not_fail_the_twin_of_a_deep_pipeline(tiny):
    deep = tiny.run(model=MOE | {"layers": 16, "qk_norm": True}, parallel={"pipeline": 8})
    twin = twin_of(deep).replace(parallel={"pipeline": 1}, train={"micro_batch_size": 4})
    ((_, differences),) = compare_on_this_rank(twin)
    assert max(differences.values()) <= 1e-4
