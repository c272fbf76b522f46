"""The planner's memory, against what the real code allocates."""

import subprocess
import sys

import pytest
from memory_trace import trace_generation, trace_training

from benchmarks.shapes import SMOLLM2
from benchmarks.tensor_memory import measure_tensor_memory
from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import load_run, parse_run
from snakelm.config.paths import shipped_project
from snakelm.plan.memory import (
    inference_memory,
    saving_bytes,
    training_memory,
    training_memory_by_rank,
)

GIB = 2**30
SMALL = {"layers": 2, "hidden_size": 256, "heads": 8, "seq_length": 512, "vocab_size": 1000}
WIDE = {"hidden_size": 2048, "seq_length": 64}  # then weights count, and not activations
HEAD_ALONE = {"vocab_size": 64000}  # the output layer has the last stage to itself
UNTIED_T5 = {"family": "t5", "tied_head": False, "vocab_size": 64000, "seq_length": 128}
INTERLEAVED = {"pipeline": 2, "schedule": "interleaved"}
LLAMA = {"family": "llama", "kv_heads": 2}
QWEN = LLAMA | {"qk_norm": True, "head_dim": 64, "sliding_window": 100, "full_attention_layers": 1}
EXPERTS = LLAMA | {"experts": 4, "ffn_size": 512}
WIDE_EXPERTS = EXPERTS | {"hidden_size": 1024, "ffn_size": 2048, "seq_length": 64}
EXPERT_2 = {"data": 4, "expert": 2}


def recipe(name):
    return load_run(shipped_project() / f"config/runs/{name}.yaml")


def small(model, parallel, samples=2, micro_batches=2, recompute=False):
    batch = samples * micro_batches * parallel.get("data", 1)
    train = {"global_batch_size": batch, "micro_batch_size": samples, "recompute": recompute}
    sections = {"model": SMALL | model, "parallel": parallel, "train": train}
    return parse_run(sections | {"data": {"prefix": "unread"}})


def tolerance(run):
    return 0.05 if run.model.family == "llama" else 0.1


def assert_matches_trace(run, precision, attention, ranks=None):
    architecture = architecture_of_run(run)
    planned = training_memory_by_rank(run, architecture, precision, attention, "cpu")
    for rank in ranks or {0, run.parallel.pipeline - 1}:
        traced = trace_training(run, architecture, precision, attention, rank)
        assert planned[rank].tensor_bytes == pytest.approx(traced, rel=tolerance(run)), rank


@pytest.mark.parametrize(
    ("run", "precision", "attention"),
    [
        (small({"dropout": 0.1}, {}), "fp32", "plain"),
        (small({"vocab_size": 32000}, {}, micro_batches=1), "fp32", "fused"),
        (small({"family": "glm"}, {"data": 2, "tensor": 2, "pipeline": 2}), "fp16", "plain"),
        (small({"family": "t5", "layers": 1}, {"data": 4, "zero": 3}), "bf16", "plain"),
        (small(QWEN, {}), "fp32", "fused"),
        (small(EXPERTS, EXPERT_2 | {"context": 2, "zero": 2}, micro_batches=1), "bf16", "fused"),
    ],
    ids=["dropout", "logits", "glm-3d", "t5-zero3", "llama", "experts-context"],
)
def test_training_matches_a_trace(run, precision, attention):
    assert_matches_trace(run, precision, attention)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "precision", "attention"),
    [
        *((small(WIDE, {"data": 4, "zero": zero}), "bf16", "fused") for zero in range(4)),
        (small(WIDE, {"data": 4, "zero": 2}), "fp32", "fused"),
        (small({}, {"tensor": 4, "sequence": True}, recompute=True), "fp16", "plain"),
        (small({"layers": 4}, {"pipeline": 4}, micro_batches=2), "fp32", "fused"),
        (small({"layers": 4}, INTERLEAVED, micro_batches=12, recompute=True), "fp32", "fused"),
        (small(HEAD_ALONE, {"data": 2, "zero": 1, "pipeline": 2}), "bf16", "fused"),
        (small(HEAD_ALONE | {"family": "t5", "dropout": 0.1}, INTERLEAVED), "fp32", "plain"),
        (small(UNTIED_T5, {}, micro_batches=1), "fp32", "plain"),
        (small({"family": "glm", "dropout": 0.1}, {}), "fp32", "fused"),
        (small({"family": "glm"}, {"tensor": 2, "sequence": True}, samples=1), "bf16", "fused"),
        (small({"family": "t5", "gated": True, "dropout": 0.1}, INTERLEAVED), "fp32", "plain"),
        (small({"family": "t5"}, {"tensor": 2, "sequence": True}, recompute=True), "bf16", "plain"),
        (small(LLAMA, {"data": 2, "tensor": 2, "pipeline": 2, "zero": 1}), "bf16", "fused"),
        (small(QWEN, {"tensor": 4}), "fp16", "plain"),
        (small(LLAMA, {"tensor": 4, "sequence": True}, recompute=True), "fp32", "fused"),
        (small(LLAMA, {}).replace(train={"document_masks": True}), "fp16", "plain"),
        (small(SMOLLM2 | {"seq_length": 1024}, {}, samples=4, micro_batches=1), "fp32", "fused"),
    ],
)
def test_other_layouts_match_a_trace(run, precision, attention):
    assert_matches_trace(run, precision, attention)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "precision", "attention"),
    [
        (small(EXPERTS | {"shared_experts": 1, "dense_layers": [0]}, {}), "fp32", "fused"),
        (small(EXPERTS, EXPERT_2 | {"tensor": 2, "sequence": True}, 2, 1, True), "bf16", "plain"),
        (small(WIDE_EXPERTS, EXPERT_2 | {"zero": 3}), "bf16", "fused"),
        (small(WIDE_EXPERTS, EXPERT_2 | {"zero": 1, "pipeline": 2}), "bf16", "fused"),
        (small(WIDE_EXPERTS, EXPERT_2, 1, 1).replace(train={"optimizer": "muon"}), "fp32", "fused"),
        (small(LLAMA, {"context": 4, "zero": 1}, 2, 1, recompute=True), "bf16", "fused"),
        (small({"family": "glm"}, {"context": 2, "pipeline": 2}), "fp32", "plain"),
    ],
)
def test_experts_and_context_match_a_trace(run, precision, attention):
    assert_matches_trace(run, precision, attention)


@pytest.mark.slow
@pytest.mark.parametrize(("grouped", "load"), [(True, 1), (False, 2)])
def test_a_grouped_matmul_and_a_rank_with_all_the_tokens_match_a_trace(grouped, load):
    run = small(WIDE_EXPERTS if grouped else EXPERTS, EXPERT_2, micro_batches=1)
    architecture = architecture_of_run(run)
    planned = training_memory(run, architecture, "bf16", "fused", "cpu", grouped, load)
    traced = trace_training(run, architecture, "bf16", "fused", 0, grouped, load)
    assert planned.tensor_bytes == pytest.approx(traced, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "precision"), [({}, "fp32"), ({"data": 4, "tensor": 2, "zero": 3}, "fp16")], ids=str
)
def test_muon_matches_a_trace(layout, precision):
    run = small(WIDE | {"family": "llama"}, layout, 1, 1).replace(train={"optimizer": "muon"})
    architecture = architecture_of_run(run)
    planned = training_memory(run, architecture, precision, "plain", "cpu")
    assert planned.kinds["activations"] == 0  # the peak is Muon's own
    traced = trace_training(run, architecture, precision, "plain")
    assert planned.tensor_bytes == pytest.approx(traced, rel=0.05)


@pytest.mark.slow
def test_the_13b_recipe_matches_a_trace_of_its_first_and_last_stage():
    assert_matches_trace(recipe("gpt2_13b"), "fp16", "plain")


@pytest.mark.slow
def test_real_ranks_hold_what_was_planned():
    """Only real transfers show that the interleaved schedule keeps what it has sent."""
    model = {"layers": 4, "hidden_size": 64, "seq_length": 128}
    run = small(model, INTERLEAVED, micro_batches=16, recompute=True)
    planned = training_memory(run, architecture_of_run(run), "fp32", "fused", "cpu")
    assert planned.tensor_bytes == pytest.approx(measure_tensor_memory(run), rel=0.1)


@pytest.mark.parametrize(
    ("model", "precision", "length", "settings"),
    [
        ({}, "fp32", 100, {"beams": 3}),
        ({}, "fp32", 8, {"quantize": "int8"}),
        ({"family": "glm"}, "fp32", 100, {"tensor": 2}),
        ({"family": "glm"}, "bf16", 8, {"quantize": "int4"}),
        ({"family": "t5"}, "fp32", 200, {}),
        (QWEN, "fp32", 200, {"beams": 3}),
        (LLAMA, "fp32", 200, {"tensor": 4}),
        (LLAMA, "fp32", 8, {"quantize": "int4"}),
        (EXPERTS | {"layers": 2, "shared_experts": 1}, "fp32", 100, {}),
        pytest.param(SMOLLM2, "fp32", 128, {"greedy": True}, marks=pytest.mark.slow),
    ],
)
def test_generation_matches_real_tensors(model, precision, length, settings):
    model = SMALL | {"layers": 4} | model
    run = parse_run({"model": model, "weights": "w", "inference": settings | {"max_new_tokens": 3}})
    architecture = architecture_of_run(run)
    prompts = [architecture.prompting(None).prepare([n] * length) for n in range(5, 9)]
    held, attention = trace_generation(run, architecture, precision, prompts)
    planned = inference_memory(run, architecture, precision, attention, "cpu", length, 4)
    assert planned.tensor_bytes == pytest.approx(held, rel=tolerance(run))


def test_the_13b_recipe_fits_16_gb_and_plain_data_parallelism_does_not():
    run = recipe("gpt2_13b")
    architecture = architecture_of_run(run)
    memory = training_memory(run, architecture, "fp16", "plain", "hip")
    assert memory.total_bytes < 16e9
    # Bounds from the recipe alone, so that a plan cannot fit by leaving something out.
    layout, kinds = run.parallel, memory.kinds
    share = architecture.parameters / (layout.tensor * layout.pipeline)
    assert kinds["master_weights"] == pytest.approx(4 * share / layout.data, rel=0.06)
    assert kinds["optimizer"] == pytest.approx(8 * share / layout.data, rel=0.06)
    assert kinds["working_weights"] + kinds["gradients"] > 0.94 * (2 + 4) * share

    plain = run.replace(
        parallel={"data": 96, "tensor": 1, "pipeline": 1, "zero": 0},
        train={"global_batch_size": 96, "micro_batch_size": 1},
    )
    memory = training_memory(plain, architecture, "fp16", "plain", "hip")
    assert memory.kinds["optimizer"] == 8 * architecture.parameters > 16 * GIB


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        ({}, True),
        ({"tensor": 4}, False),
        ({"tensor": 4, "quantize": "int4"}, True),
        ({"tensor": 2, "pipeline": 2}, False),
    ],
)
def test_glm_130b_on_32_gb(settings, fits, monkeypatch):
    monkeypatch.chdir(shipped_project())
    run = recipe("glm_130b").replace(inference=settings)
    memory = inference_memory(run, architecture_of_run(run), "fp16", "plain", "hip")
    assert (memory.total_bytes <= 32 * GIB) == fits


def test_the_cache_follows_the_runs_own_prompts(tmp_path):
    def cache(**settings):
        run = parse_run({"model": SMALL, "weights": "w", "inference": settings})
        return inference_memory(run, architecture_of_run(run), "fp32", "fused", "cuda").kinds[
            "cache"
        ]

    token = 2 * 2 * 256 * 4  # keys and values, in two layers
    (tmp_path / "ids.csv").write_text("1, 2, 3\n" + "4, " * 99 + "4\n")
    assert 2 * 132 * token <= cache(start_ids=str(tmp_path / "ids.csv")) < 2 * 140 * token
    assert cache(prompts_file=str(tmp_path / "absent.txt")) == 16 * 512 * token


def test_without_zero_one_replica_saves_everything():
    run = small({}, {"data": 4})
    architecture = architecture_of_run(run)
    assert saving_bytes(run, architecture) == 12 * architecture.parameters
    assert (
        saving_bytes(run.replace(parallel={"zero": 1}), architecture) == 3 * architecture.parameters
    )


def test_the_arithmetic_imports_no_torch():
    code = "import sys, snakelm.plan.memory, snakelm.plan.disk; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
