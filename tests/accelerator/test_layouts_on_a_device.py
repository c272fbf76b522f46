"""Every family and layout, on a strict device and under NCCL's rules."""

import pytest
from accelerator.workloads import (
    BF16,
    FP32,
    Z100,
    generate,
    generate_with_experts,
    on_every_rank,
    run_of,
    train,
    train_experts,
)

pytestmark = pytest.mark.slow
FAMILIES = ("gpt2", "t5", "glm", "llama")
INTERLEAVED = {"schedule": "interleaved"}

# The layout, the arithmetic, the micro-batches, and the families in CI. `make soak` runs all.
TRAINING = [
    ({}, FP32, 1, FAMILIES),
    ({"data": 2}, BF16, 2, ["gpt2", "t5"]),
    ({"data": 2, "zero": 2}, FP32, 2, ["glm"]),
    ({"data": 2, "zero": 3}, Z100, 1, ["t5", "glm", "llama"]),
    ({"data": 2, "tensor": 2, "zero": 3, "sequence": True}, BF16, 1, ["glm", "llama"]),
    ({"data": 2, "tensor": 2, "pipeline": 2, "zero": 1}, Z100, 2, ["gpt2"]),
    ({"pipeline": 4}, FP32, 5, ["t5"]),
    ({"pipeline": 3}, BF16, 2, ["glm"]),  # fewer micro-batches than stages
    ({"pipeline": 3} | INTERLEAVED, FP32, 3, ["gpt2", "llama"]),
    ({"tensor": 2, "pipeline": 2, "sequence": True} | INTERLEAVED, BF16, 2, ["t5"]),
    ({"tensor": 2, "sequence": True}, FP32, 1, ["gpt2"]),
    ({"data": 2, "pipeline": 2} | INTERLEAVED, FP32, 2, ["glm"]),
]
DECODING = [
    ({}, FP32, {"greedy": True}),
    ({"tensor": 2}, BF16, {"top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}),
    ({"pipeline": 3}, Z100, {"greedy": True, "quantize": "int8"}),
    ({"tensor": 2, "pipeline": 2}, Z100, {"beams": 2, "quantize": "int4"}),
]


def name(value):
    return "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("family", "layout", "arithmetic", "micro_batches"),
    [
        pytest.param(family, *case, marks=[] if family in in_ci else [pytest.mark.soak])
        for *case, in_ci in TRAINING
        for family in FAMILIES
    ],
    ids=name,
)
def test_training_saving_and_scoring(tiny, tmp_path, family, layout, arithmetic, micro_batches):
    on_every_rank(train, run_of(tiny, family, layout, arithmetic, micro_batches), tmp_path)


@pytest.mark.parametrize(
    ("layout", "arithmetic"),
    [
        ({"data": 3, "tensor": 2}, BF16),  # the last replica has no matrix
        ({"data": 2, "tensor": 2, "zero": 1}, Z100),
        pytest.param(
            {"data": 2, "tensor": 2, "pipeline": 2, "zero": 1}, FP32, marks=pytest.mark.soak
        ),
    ],
    ids=name,
)
def test_muon_with_z_loss(tiny, tmp_path, layout, arithmetic):
    recipe = arithmetic | {"optimizer": "muon", "z_loss": 1e-4}
    on_every_rank(train, run_of(tiny, "llama", layout, recipe), tmp_path)


@pytest.mark.parametrize(
    ("family", "layout", "arithmetic"),
    [
        ("gpt2", {"context": 2, "zero": 3}, Z100),
        ("glm", {"context": 2, "pipeline": 2}, BF16),
        ("llama", {"context": 2, "tensor": 2, "sequence": True}, BF16),
    ],
    ids=name,
)
def test_context_parallelism(tiny, tmp_path, family, layout, arithmetic):
    on_every_rank(train, run_of(tiny, family, layout, arithmetic), tmp_path)


@pytest.mark.parametrize(
    ("layout", "arithmetic", "grouped_matmul"),
    [
        ({}, Z100, False),
        ({"tensor": 2, "sequence": True}, BF16, True),
        ({"data": 2, "expert": 2, "context": 2, "zero": 3}, Z100, False),
        ({"data": 2, "expert": 2, "pipeline": 2, "zero": 1}, BF16 | {"optimizer": "muon"}, True),
        pytest.param({"data": 4, "expert": 4, "tensor": 2}, Z100, False, marks=pytest.mark.soak),
        pytest.param(
            {"data": 4, "expert": 2, "pipeline": 2} | INTERLEAVED,
            FP32,
            False,
            marks=pytest.mark.soak,
        ),
    ],
    ids=name,
)
def test_experts(tiny, tmp_path, layout, arithmetic, grouped_matmul):
    run = run_of(tiny, "llama", layout | {"expert": 1}, arithmetic, micro_batches=2)
    run = run.replace(model={"experts": 4, "shared_experts": 1}, parallel=layout)
    on_every_rank(train_experts, run, tmp_path, grouped_matmul)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_ci_each_family_meets_each_kind_of_parallelism(family):
    keys = {key for layout, *_, in_ci in TRAINING if family in in_ci for key in layout}
    assert keys == {"data", "zero", "tensor", "sequence", "pipeline", "schedule"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("layout", "arithmetic", "settings"), DECODING, ids=name)
def test_decoding(tiny, family, layout, arithmetic, settings):
    on_every_rank(generate, run_of(tiny, family, layout, arithmetic, inference=settings))


@pytest.mark.parametrize(("layout", "arithmetic", "settings"), DECODING, ids=name)
def test_decoding_with_experts(tiny, layout, arithmetic, settings):
    run = run_of(tiny, "llama", layout, arithmetic, inference=settings)
    on_every_rank(generate_with_experts, run.replace(model={"experts": 4, "shared_experts": 1}))
