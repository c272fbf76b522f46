"""Decoding with grouped queries and a sliding window, against whole passes without a KV cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from infer.test_quantizing import round_weights
from infer.tiny_model import LLAMA, RandomWeights

from benchmarks.forcing import forced_logits
from snakelm.config import InferenceConfig
from snakelm.infer import forward
from snakelm.infer.batch_inputs import Span, token_rows
from snakelm.infer.cache import Batch, KVCache
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload, gemms_of
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.kernels.native import library
from snakelm.kernels.native.graph import CpuGraph
from snakelm.kernels.quantized import BITS
from snakelm.models import architecture_of
from snakelm.models.prompting import Prefix

CPU = torch.device("cpu")
PROMPTS = [[5, 80, 200, 7, 31, 2, 99], [17], [250, 3, 44]]
WEIGHTS = RandomWeights(LLAMA)


def load(weights=WEIGHTS, kind=None):
    return load_model(weights, Workload.of(PROMPTS, 8), CPU, "fp32", quantize=kind)


@pytest.fixture(params=["in C", "PyTorch's", "plain"])
def model(request, monkeypatch):
    monkeypatch.setattr(forward, "WINDOW", 8)
    monkeypatch.setenv(library.SWITCH, str(int(request.param != "PyTorch's")))
    return replace(load(), attention="plain" if request.param == "plain" else "fused")


def assert_steps_match_whole_passes(model, weights, prompts, graphed):
    logits = forced_logits(model, [Prefix(prompt) for prompt in prompts], range(12), graphed)
    for row, prompt in zip(logits, prompts, strict=True):
        expected = weights.logits([[*prompt, *range(12)]])[0, len(prompt) - 1 :]
        assert (row - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("graphed", [True, False])
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["batch", "alone"])
def test_steps_give_the_logits_of_a_whole_pass(model, prompts, graphed):
    assert_steps_match_whole_passes(model, WEIGHTS, prompts, graphed)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_scores_as_large_as_qwen2s_survive_16_bits_without_a_fused_kernel(dtype):
    """Biases on the slowest frequency add the same 16,384 to every score."""
    weights = RandomWeights(LLAMA.model_copy(update={"qk_norm": False, "rope_theta": 1e12}))
    for name, values in weights.tensors.items():
        if name.endswith("qkv.weight"):
            values.mul_(0.5).view(2, 5, 16, -1)[:, :4, 15] = 0
        elif name.endswith("qkv.bias"):
            values.view(2, 5, 16)[:, :4, 15] = 256
    model = replace(load_model(weights, Workload.of(PROMPTS, 8), CPU, dtype), attention="plain")
    logits = forced_logits(model, [Prefix(PROMPTS[0])], range(12), graphed=True)[0, 1:]
    tokens = torch.tensor([[*PROMPTS[0], *range(12)]])
    trained = weights.architecture.build(attention="plain")
    trained.load_state_dict(weights.tensors, assign=True)
    whole = trained.to(model.dtype).logits(trained(tokens))[0, 7:]
    expected = weights.logits(tokens)[0, 7:]
    for found in (logits, whole):
        assert (found.float() - expected).norm() <= 0.05 * expected.norm()
    whole.float().mean().backward()
    assert all(each.grad.isfinite().all() for each in trained.parameters())


def test_each_beam_sees_its_own_ancestors_within_the_window(model):
    settings = InferenceConfig(beams=3, max_new_tokens=9)
    decoder = Decoder(model, settings, LogitsProcessors(WEIGHTS.architecture.prompting(None)))
    for prompt, completion in zip(PROMPTS, decoder.complete(PROMPTS), strict=True):
        lines, sums = torch.tensor([prompt]), torch.zeros(1, 1)
        for _ in range(9):
            sums, best = (sums + WEIGHTS.logits(lines)[:, -1].log_softmax(-1)).flatten().topk(3)
            lines, sums = torch.cat([lines[best // 257], best[:, None] % 257], 1), sums[:, None]
        assert prompt + completion == lines[0].tolist()


@pytest.mark.parametrize("kind", BITS)
def test_quantised_at_smollm2s_width_it_is_the_model_of_the_rounded_weights(kind):
    """576 columns are nine groups at 8 bits, and no power of two."""
    config = LLAMA.model_copy(update={"hidden_size": 576, "ffn_size": 96})
    weights, bits = RandomWeights(config), BITS[kind]
    model = load(weights, kind)
    assert model.gemm_methods["mlp.up"] == f"{kind}-native"
    assert model.stage.blocks["0"].mlp.up.scales.size(1) == {8: 9, 4: 18}[bits]
    round_weights(weights, kind)
    assert_steps_match_whole_passes(model, weights, PROMPTS, graphed=True)


def test_a_replayed_layer_calls_nothing_but_c():
    def calls_to_pytorch(layers):
        changes = {"layers": layers, "qk_norm": False}
        stage = load(RandomWeights(LLAMA.model_copy(update=changes))).stage
        span, graph = Span([5], np.arange(1), Prefix([5]), 1), CpuGraph()
        rows, cache = torch.from_numpy(token_rows([span], 1, 8, 8)), KVCache(8, "fused")
        batch = Batch(cache, rows)
        stage(batch.tokens, cache=batch)
        graph.record(lambda: stage(batch.tokens, cache=batch))
        return len(graph._calls)

    assert calls_to_pytorch(2) == calls_to_pytorch(4) > 0


def test_candidate_pruning_reads_the_untied_head():
    prompting = WEIGHTS.architecture.prompting(None)
    settings = InferenceConfig(greedy=True, max_new_tokens=12)
    decoder = Decoder(load(), settings, LogitsProcessors(prompting))
    assert decoder.pruner and decoder.uses_graph
    for prompt, completion in zip(PROMPTS, decoder.complete(PROMPTS), strict=True):
        likeliest = WEIGHTS.logits([prompt + completion])[0].argmax(-1)
        assert completion == likeliest[len(prompt) - 1 : -1].tolist()


def test_the_gemms_of_ranks_that_share_kv_heads():
    gemms = gemms_of(architecture_of(LLAMA.model_copy(update={"kv_heads": 1})), 2)
    assert {each.name: (each.k, each.n, each.bias) for each in gemms} == {
        "attention.qkv": (48, (6 + 2) * 16 // 2, True),
        "attention.out": (6 * 16 // 2, 48, False),
        "mlp.up": (48, 80, False),
        "mlp.down": (40, 48, False),
        "logits": (48, 192, False),
    }
    assert gemms[-1].modules == ("head",)


def test_a_kv_cache_that_is_made_in_a_graph_shares_no_memory_with_the_layers():
    """Here the cache has an MLP's size."""
    weights = RandomWeights(LLAMA.model_copy(update={"ffn_size": 12 * LLAMA.kv_heads * 16}))
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.clear()
    graphed, eager = (
        Decoder(
            load(weights),
            InferenceConfig(max_new_tokens=11, graph=graph),
            LogitsProcessors(prompting),
        ).complete([[17]])
        for graph in (True, False)
    )
    assert graphed == eager
