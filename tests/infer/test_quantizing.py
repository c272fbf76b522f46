"""What a model becomes when it is quantised as it loads."""

import pytest
import torch
import torch.nn.functional as F
from infer.tiny_model import CONFIG, GLM, LLAMA, MIXTURE, RandomWeights, t5_config

from snakelm.config import InferenceConfig
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.quantizing import prepared_for, quantized_output, quantized_part
from snakelm.kernels.quantized import BITS
from snakelm.models.equalized import Equalized

CPU, IDS = torch.device("cpu"), torch.arange(20).view(2, 10)


def load(source, kind):
    return load_model(source, Workload(1, 8, 8), CPU, "fp32", quantize=kind)


def rounded(source, kind, name, box):
    if source.architecture.weights[name].quantizable:
        return quantized_part(source, name, box, kind, CPU).dequantize(torch.float32)
    if name not in source.architecture.spec.head.weights() or len(box) == 1:
        return source.read(name, box)
    rows, mean, spread = quantized_output(source, name, box, torch.float32, CPU)
    return mean + spread * rows.dequantize(torch.float32)


def round_weights(weights, kind):
    """Make these the floats that the quantised model stands for."""
    source, table = prepared_for(weights, kind), weights.architecture.weights
    weights.tensors = {name: rounded(source, kind, name, w.whole) for name, w in table.items()}


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("native", ["1", "0"])
@pytest.mark.parametrize("config", [CONFIG, LLAMA, MIXTURE], ids=["tied", "untied", "experts"])
@torch.no_grad()
def test_it_is_the_model_of_the_rounded_weights(config, native, kind, monkeypatch):
    monkeypatch.setenv("SNAKELM_NATIVE", native)
    source = RandomWeights(config)
    model = load(source, kind)
    assert model.quantize == kind and model.gemm_methods["logits"].startswith("int8-")
    integers = {name for name, held in model.stage.named_parameters() if held.dtype == torch.int8}
    layers = {name for name, weight in source.architecture.weights.items() if weight.quantizable}
    assert integers - layers == {"tokens.weight" if config is CONFIG else "head.weight"}
    assert layers < integers
    round_weights(source, kind)
    found, expected = model.stage.logits(model.stage(IDS)), source.logits(IDS)
    assert (found - expected).norm() <= (2e-4 if native == "1" else 1e-5) * expected.norm()


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_get_the_numbers_of_the_whole_weight(kind, ranks):
    weights = RandomWeights(GLM.model_copy(update={"ffn_size": 96}))  # cuts are inside groups
    for name, weight in weights.architecture.weights.items():
        if weight.axis is not None:
            boxes = [weight.whole, *(weight.box(ranks, rank) for rank in range(ranks))]
            whole, *shards = (rounded(prepared_for(weights, kind), kind, name, b) for b in boxes)
            assert torch.equal(torch.cat(shards, weight.axis), whole)


@pytest.mark.parametrize("config", [LLAMA, GLM, t5_config(gated=True)], ids=["llama", "glm", "t5"])
def test_equalising_changes_the_weights_and_not_what_they_compute(config):
    weights = RandomWeights(config)
    keywords = {
        "llama": {},
        "glm": {"positions": IDS % 10, "context": torch.tensor([3, 3])},
        "t5": {"source_mask": IDS >= 0, "decoder_tokens": IDS},
    }[config.family]
    weights.tensors["blocks.0.mlp.up.weight"][4:6] = 0  # a dead unit
    expected, before, source = weights.logits(IDS, **keywords), weights.tensors, Equalized(weights)
    weights.tensors = {n: source.read(n, w.whole) for n, w in weights.architecture.weights.items()}
    assert not torch.equal(
        *(each["blocks.1.mlp.down.weight"] for each in (before, weights.tensors))
    )
    assert (weights.logits(IDS, **keywords) - expected).norm() <= 1e-4 * expected.norm()


def test_each_expert_is_equalised_and_its_router_is_left_alone():
    weights = RandomWeights(MIXTURE)
    expected, before, source = weights.logits(IDS), weights.tensors, Equalized(weights)
    weights.tensors = {n: source.read(n, w.whole) for n, w in weights.architecture.weights.items()}
    changed = {name for name in before if not torch.equal(before[name], weights.tensors[name])}
    assert changed == {name for name in before if name.endswith(("up.weight", "down.weight"))}
    assert (weights.logits(IDS) - expected).norm() <= 1e-4 * expected.norm()
    squares = source.input_squares("blocks.2.mlp.experts.5.up.weight", range(48))
    assert torch.equal(squares, before["blocks.2.mlp_norm.weight"].square())


def test_equalising_lessens_the_error_that_a_huge_unit_causes():
    weights, x = (
        RandomWeights(LLAMA),
        torch.randn(64, 48, generator=torch.Generator().manual_seed(0)),
    )
    names = [f"blocks.0.mlp.{matmul}.weight" for matmul in ("up", "down")]
    weights.tensors[names[0]][:2] *= 30

    def error(source):
        up, down = (weights.architecture.weights[name].whole for name in names)
        value, gate = F.linear(x, source.read(names[0], up)).unflatten(1, (-1, 2)).unbind(2)
        change = rounded(source, "int4", names[1], down) - source.read(names[1], down)
        return F.linear(value * F.silu(gate), change).norm()

    assert error(Equalized(weights)) < 0.25 * error(weights)


@torch.no_grad()
def test_logits_stay_true_beside_a_constant_column_that_meets_a_huge_activation():
    """As in GPT-2, whose logits all lie near -100."""
    source = RandomWeights()
    table, hidden = source.tensors["tokens.weight"][:257], torch.ones(1, 32)
    table[:, 5], hidden[:, 5] = -0.3 + 0.003 * table[:, 5], 300
    found = load(source, "int4").stage.logits(hidden)
    torch.testing.assert_close(found, hidden @ table.T, atol=0.15, rtol=0)


def test_a_quantised_output_layer_is_not_pruned():
    source = RandomWeights()
    processors = LogitsProcessors(source.architecture.prompting(None))
    assert Decoder(load(source, "int8"), InferenceConfig(greedy=True), processors).pruner is None
