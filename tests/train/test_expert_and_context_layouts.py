"""Expert and context parallelism against one process. It also runs on the oldest PyTorch."""

from functools import partial
from itertools import combinations

import faults
import numpy as np
import pytest
from tiny import assert_equivalent, assert_identical, curve, events

from snakelm.config import ParallelConfig
from snakelm.train.verify import verify_layout

pytestmark = pytest.mark.slow

MOE = {"family": "llama", "kv_heads": 2, "experts": 8}
MIXED = MOE | {"shared_experts": 1, "dense_layers": [0], "normalize_top_k": False, "qk_norm": True}
WINDOWED = MOE | {"kv_heads": 1, "sliding_window": 8, "full_attention_layers": 1}
AGAIN, MASKS, MUON = {"recompute": True}, {"document_masks": True}, {"optimizer": "muon"}
INTERLEAVED = {"pipeline": 2, "schedule": "interleaved"}

# The layout, the model and the recipe.
IN_CI = [
    ({"data": 2, "expert": 2}, MOE, {}),
    ({"data": 4, "expert": 4, "zero": 3}, MOE | {"experts": 4}, AGAIN),
    ({"data": 4, "expert": 2, "zero": 2}, MIXED, MUON),
    ({"data": 2, "expert": 2, "tensor": 2, "sequence": True}, MIXED, AGAIN),
    ({"data": 2, "expert": 2, "zero": 1} | INTERLEAVED, MIXED, {}),
    ({"data": 2, "expert": 2, "context": 2, "zero": 3}, WINDOWED, MASKS | AGAIN),
    ({"data": 2, "context": 2}, {"family": "glm"}, {}),
    ({"context": 4, "zero": 1}, WINDOWED, MASKS),
    ({"context": 2, "tensor": 2, "sequence": True}, {"family": "gpt2"}, MASKS),
    ({"context": 2, "pipeline": 2}, MOE, AGAIN | MUON),
]
OTHERS = [{"data": 2}, {"tensor": 2}, {"tensor": 2, "sequence": True}, {"pipeline": 2}, INTERLEAVED]
OTHERS += [{"data": 2, "zero": zero} for zero in (1, 2, 3)]
IN_SOAK = [
    *(({"context": n} | other, WINDOWED, MASKS | AGAIN) for n in (2, 4) for other in OTHERS),
    *(
        (other | {"data": n * other.get("data", 1), "expert": n}, MIXED, AGAIN)
        for n in (2, 4)
        for other in OTHERS
    ),
    ({"data": 2, "expert": 2, "context": 4}, MIXED, {}),
    ({"data": 4, "expert": 4, "context": 2}, MIXED, {}),
    ({"data": 4, "expert": 2, "tensor": 2, "zero": 1}, MOE, MUON),
]


def name(values):
    return "-".join(f"{key}{value}" for key, value in values.items() if key != "kv_heads")


def verified(tiny, layout, model, recipe, **sections):
    model = {"layers": 5, "heads": 8, "hidden_size": 48} | model
    train = {"global_batch_size": 8 * layout.get("data", 1)} | recipe
    return verify_layout(tiny.run(model=model, parallel=layout, train=train, **sections))


@pytest.mark.parametrize(
    ("layout", "model", "recipe"),
    [*IN_CI, *(pytest.param(*case, marks=pytest.mark.soak) for case in IN_SOAK)],
    ids=name,
)
def test_it_trains_as_one_process(tiny, layout, model, recipe):
    (comparison,) = verified(tiny, layout, model, recipe)
    assert ("routing" in comparison.differences) == ("experts" in model)
    assert max(comparison.differences.values()) <= 1e-4, comparison


def test_in_ci_each_of_the_two_axes_meets_each_other():
    def wide(layout):
        return [axis for axis, size in ParallelConfig(**layout).axes.items() if size > 1]

    pairs = {frozenset(pair) for layout, *_ in IN_CI for pair in combinations(wide(layout), 2)}
    wanted = combinations(ParallelConfig().axes, 2)
    assert pairs >= {frozenset(pair) for pair in wanted if {"expert", "context"} & set(pair)}


def test_packed_chats_in_16_bits(tiny):
    layout = {"context": 2}
    chats = {"prefix": None, "source": "chats.jsonl", "chat": True}
    exact, narrow = verified(tiny, layout, MIXED, {"precision": "bf16"}, data=chats)
    assert exact.passed, exact
    assert narrow.passed, narrow


@pytest.mark.parametrize(
    ("fault", "layout", "fails"),
    [
        (
            partial(faults.without, "_average_expert_gradients"),
            {"data": 2, "expert": 2},
            "gradients",
        ),
        (partial(faults.verifying, faults.balancing_each_rank_alone), {"data": 2}, "gradients"),
        (partial(faults.verifying, faults.choosing_the_least_probable), {"data": 2}, "routing"),
        (partial(faults.verifying, faults.counting_positions_from_0), {"context": 2}, "gradients"),
    ],
    ids=["expert", "balancing", "routing", "context"],
)
def test_verify_finds_a_planted_fault(tiny, fault, layout, fails):
    with fault():
        (comparison,) = verified(tiny, layout, MOE, {})
    assert not comparison.passed
    assert comparison.differences[fails] > 1e-2, comparison


@pytest.mark.parametrize(
    "layout",
    [
        {"data": 2, "expert": 2, "zero": 3},
        pytest.param({"data": 4, "expert": 4, "tensor": 2}, marks=pytest.mark.soak),
    ],
    ids=name,
)
def test_ranks_whose_experts_get_no_tokens_or_all(tiny, layout):
    with faults.verifying(faults.collapsed_routers):
        (comparison,) = verified(tiny, layout, MOE | {"normalize_top_k": False}, AGAIN)
    del comparison.differences["routing"]  # which the reference follows, and rightly objects to
    assert comparison.passed, comparison


def test_a_checkpoint_of_expert_4_resumes_on_context_2_by_tensor_2(tiny, tmp_path):
    settings = {"model": MOE, "train": {"balance_loss": 0.1}}
    one, moved = tmp_path / "one", tmp_path / "moved"
    tiny.train(one, **settings)
    with faults.planted(faults.ask_to_stop, [9], rank=1):
        assert tiny.train(moved, parallel={"data": 4, "expert": 4, "zero": 1}, **settings) is None
    assert len(curve(moved)) == 9
    tiny.train(moved, parallel={"context": 2, "tensor": 2}, **settings)
    assert_equivalent(moved, one)
    np.testing.assert_allclose(curve(moved, "balance_loss"), curve(one, "balance_loss"), rtol=1e-4)
    assert curve(moved, "max_expert_load") == curve(one, "max_expert_load")
    ours, theirs = (events(run, "validation")[-1]["val_loss"] for run in (moved, one))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.soak
def test_with_dropout_resuming_is_exact(tiny, tmp_path):
    layout = {"data": 2, "expert": 2, "context": 2, "zero": 1}
    settings = {"model": MIXED | {"dropout": 0.1}, "parallel": layout, "train": AGAIN}
    tiny.train(tmp_path / "unbroken", **settings)
    with faults.planted(faults.ask_to_stop, [13], rank=1):
        assert tiny.train(tmp_path / "resumed", **settings) is None
    tiny.train(tmp_path / "resumed", **settings)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")
