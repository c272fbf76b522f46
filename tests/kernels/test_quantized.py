import gguf
import pytest
import torch
import torch.nn.functional as F
from infer.tiny_model import CONFIG, RandomWeights
from sat_files import quantized_shard, write_sat
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.quantization import compare, held_bytes, windows_of
from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.generate import generate
from snakelm.infer.loading import load_model
from snakelm.infer.quantizing import quantized_part
from snakelm.kernels.linear import METHODS, available_methods
from snakelm.kernels.native import library
from snakelm.kernels.quantized import (
    BITS,
    Quantized,
    default_groups,
    pack_int4,
    quantize,
    quantize_like_sat,
    unpack_int4,
)
from snakelm.models.equalized import Equalized

CPU = torch.device("cpu")
QUANTIZED_METHODS = [
    name for bits in (8, 4) for name in available_methods(CPU, torch.float32, bits)
]
EXPANDING = ["int8-expand", "int4-expand"]  # test_gemv.py has the others, which round their input


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def load(source, quantize=None):
    return load_model(source, Workload(1, 8, 8), CPU, "fp32", quantize=quantize)


@pytest.mark.parametrize("bits", [8, 4])
def test_fp16_weights_get_sats_bytes_and_scales(bits):
    weight = (0.02 * random(300, 4096)).half()  # more than one block of rows
    stored, scales = quantized_shard(weight, bits)
    ours = quantize_like_sat(weight, bits)
    assert torch.equal(pack_int4(ours.values) if bits == 4 else ours.values, stored)
    assert torch.equal(ours.scales[:, 0], scales)
    assert torch.equal(ours.dequantize(torch.float16), ours.values.half() * scales[:, None])


def test_nibbles_are_in_sats_order():
    assert pack_int4(torch.tensor([3, -2], dtype=torch.int8)).item() == 0x3E
    pairs = torch.cartesian_prod(*[torch.arange(-8, 8, dtype=torch.int8)] * 2)
    assert torch.equal(unpack_int4(pack_int4(pairs)), pairs)


@pytest.mark.parametrize("bits", [8, 4])
def test_zero_and_subnormal_rows_keep_their_signs(bits):
    least = 2.0**-24  # the scale of the second row rounds down to this
    large = round(1.4 * (2 ** (bits - 1) - 1)) * least
    weight = torch.tensor([[0.0, 0.0], [large, -large]]).half()
    for rounded in (quantize(weight, bits), quantize_like_sat(weight, bits)):
        assert torch.equal(rounded.dequantize(torch.float16).sign(), weight.sign())


def test_at_8_bits_each_weight_is_within_half_a_step_of_its_own_group():
    weight = random(5, 128) * torch.tensor([1.0, 1000.0]).repeat_interleave(64)
    error = (quantize(weight, 8, 2).dequantize(torch.float32) - weight).view(5, 2, 64).abs()
    assert (error.amax(2) <= 0.501 * weight.view(5, 2, 64).abs().amax(2) / 128).all()


def test_4_bits_lose_less_than_llama_cpps_q4_0_and_least_in_important_columns():
    weight, q4_0 = random(200, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), q4_0), q4_0)) - weight
    importance = torch.where(torch.arange(256) % 16 == 0, 100.0, 1.0)
    ours, weighted = (
        quantize(weight, 4, 8, each).dequantize(torch.float32) - weight
        for each in (None, importance)
    )
    assert ours.norm() < 0.98 * theirs.norm()
    assert weighted[:, ::16].norm() < 0.7 * ours[:, ::16].norm()


def test_default_groups_have_a_fixed_size_where_the_width_allows():
    assert [default_groups(columns, 8) for columns in (12288, 1536, 48, 30)] == [192, 24, 3, 1]
    assert default_groups(12288, 4) == 384


@pytest.mark.parametrize("name", EXPANDING)
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(
    ("outputs", "inputs", "groups"), [(48, 32, 1), (5, 7, 1), (130, 96, 3), (700, 2048, 32)]
)
def test_each_method_gives_the_matmul_with_the_expanded_weight(name, rows, outputs, inputs, groups):
    method, x, bias = METHODS[name], random(1, rows, inputs), random(outputs)
    weight = quantize(random(outputs, inputs) / inputs**0.5, method.bits, groups)
    before = weight.values.clone()
    packed, exact = method.prepare(weight), weight.dequantize(torch.float64)
    for offset in (None, bias):
        expected = F.linear(x.double(), exact, None if offset is None else offset.double())
        torch.testing.assert_close(method.multiply(x, packed, offset), expected.float())
    assert torch.equal(weight.values, before)


@pytest.mark.parametrize("name", [*EXPANDING, "widened"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 20])
def test_16_bit_inputs_are_rounded_once(name, dtype, rows):
    method, x, bias = METHODS[name], random(rows, 64).to(dtype), random(40).to(dtype)
    weight = (random(40, 64) / 8).to(dtype)
    held = quantize(weight, method.bits, 2) if method.bits else weight
    exact = held.dequantize(torch.float32) if method.bits else weight.float()
    expected = F.linear(x.float(), exact, bias.float()).to(dtype)
    torch.testing.assert_close(method.multiply(x, method.prepare(held), bias), expected)


class LargestResult(TorchDispatchMode):
    """The most floating-point numbers that any operator returned."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", QUANTIZED_METHODS)
def test_a_large_weight_stays_small_and_is_never_expanded_whole(name):
    method, size = METHODS[name], 2048
    weight = quantize(random(size, size), method.bits, default_groups(size, method.bits))
    with LargestResult() as largest:
        packed = method.prepare(weight)
        for rows in (1, 64):
            method.multiply(torch.ones(rows, size), packed, None)
    assert 0 < largest.elements <= size**2 // 8
    assert packed.values.nbytes <= size**2 * method.bits / 8


@pytest.mark.parametrize("kind", BITS)
def test_other_devices_expand_blocks_in_the_inference_dtype(kind):
    """Tensors without storage take an accelerator's path, here at GLM-130B's width."""
    x = torch.empty(1, 3, 12288, device="meta", dtype=torch.float16)
    ((name, method),) = available_methods(x.device, x.dtype, BITS[kind]).items()
    values, scales = x.new_empty((8192, 12288), dtype=torch.int8), x.new_empty((8192, 1))
    packed = method.prepare(Quantized(values, scales, BITS[kind]))
    with LargestResult() as largest:
        result = method.multiply(x, packed, x.new_empty(8192))
    assert (name, result.shape, result.dtype) == (f"{kind}-expand", (1, 3, 8192), x.dtype)
    assert 2**23 < largest.elements <= 2**24


@pytest.mark.slow
def test_a_quantised_model_gives_the_same_tokens_on_any_layout(tmp_path):
    model = RandomWeights().save(tmp_path / "model")
    common = {"quantize": "int4", "greedy": True, "max_new_tokens": CONFIG.seq_length // 2}
    alone, shared = (
        generate(model, InferenceConfig(**common, tensor=n, pipeline=n), device="cpu")
        for n in (1, 2)
    )
    assert shared.quantize == "int4" and shared.samples == alone.samples


@pytest.mark.parametrize(
    ("stored", "wanted", "held"), [(8, None, "int8"), (4, "int8", "int4"), (8, "int4", "int4")]
)
def test_a_quantised_checkpoint_keeps_its_numbers_unless_fewer_bits_are_wanted(
    stored, wanted, held, tmp_path, monkeypatch
):
    monkeypatch.setenv(library.SWITCH, "0")  # the kernels in C round their input
    write_sat(tmp_path, tp=2, bits=stored)
    source = find_model(tmp_path, assumed={"heads": 4}).open()
    model = load(source, wanted)
    assert model.quantize == held
    for name in ("blocks.1.mlp.up", "blocks.1.mlp.down"):
        box = source.architecture.weights[f"{name}.weight"].whole
        expected = source.read_quantized(f"{name}.weight", box).dequantize(torch.float32)
        if BITS[held] < stored:
            again = quantized_part(Equalized(source), f"{name}.weight", box, held, CPU)
            expected = again.dequantize(torch.float32)
        layer = model.stage.get_submodule(name)
        found = layer.multiply(torch.eye(len(box[1])), layer.weight, None).T
        assert torch.equal(found, expected)


@pytest.mark.slow
def test_int8_keeps_gpt2_within_half_a_percent_in_a_quarter_of_the_memory(demo_prefix):
    source, windows = find_model("openai-community/gpt2").open(), windows_of(demo_prefix, 4, 256)
    plain, quantized = load(source), load(source, "int8")
    (expected, _), (found, divergence) = compare([plain, quantized], windows)
    assert 10 < expected < 60
    assert found == pytest.approx(expected, rel=0.005) and divergence < 0.001
    assert held_bytes(quantized) < 0.27 * held_bytes(plain)
