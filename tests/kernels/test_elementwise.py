"""RMSNorm, SwiGLU and RoPE, and the matmul that makes its input again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from elementwise_oracle import NAMES, arguments_of, assert_like_plain, output_and_gradients
from infer.tiny_model import CONFIG, LLAMA, RandomWeights
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from snakelm.kernels.elementwise import gelu_tanh, plain_rotate, plain_swiglu, rotate, swiglu
from snakelm.kernels.matmul import Recompute, linear
from snakelm.kernels.native import library
from snakelm.kernels.native.rows import REPLACEMENTS
from snakelm.parallel.compiling import compile_stage

WIDTHS = (6, 18, 64, 576)


@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_in_c_give_the_plain_output_and_gradients(each_build, name):
    for width in WIDTHS:
        for dtype in library.FLOATS:
            assert_like_plain(name, width, dtype)


@pytest.mark.parametrize("name", NAMES)
def test_so_does_what_an_accelerator_runs(monkeypatch, name):
    monkeypatch.setenv(library.SWITCH, "0")
    for dtype in library.FLOATS:
        assert_like_plain(name, 18, dtype)


@pytest.mark.parametrize("samples", [1, 2])
def test_rotation_in_c_has_the_plain_ones_bits(each_build, samples):
    for width in WIDTHS:
        heads, cos, sin = arguments_of("rotate", width)
        arguments = heads, cos[:samples], sin[:samples]
        results = (output_and_gradients(each, arguments) for each in (rotate, plain_rotate))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    with pytest.raises(ValueError, match="cannot rotate"):
        rotate(heads, cos[:, 1:], sin[:, 1:])


def test_swiglu_in_c_takes_any_gate(each_build):
    gates = torch.tensor([-1e30, -200, -87, -59, 0, 59, 200, 1e30, torch.nan])
    x = torch.stack([torch.ones_like(gates), gates], 1).view(1, -1).requires_grad_()
    results = (output_and_gradients(each, [x]) for each in (swiglu, plain_swiglu))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("dtype", library.FLOATS)
def test_gelu_in_c_gives_pytorchs_output_and_gradient(each_build, dtype):
    x = torch.linspace(-12, 12, 70 * 1001).view(70, 1001)
    x[0, :3] = torch.tensor([-6e4, 6e4, torch.nan])
    x = x.to(dtype).requires_grad_()
    wide, gradient = x.detach().double().requires_grad_(), x.detach().flip(0).cos()
    ours, theirs = gelu_tanh(x), F.gelu(wide, approximate="tanh")
    assert "GELU" in ours.grad_fn.name()
    ours.backward(gradient), theirs.backward(gradient.double())
    expected = theirs.to(dtype), wide.grad.to(dtype)
    torch.testing.assert_close((ours, x.grad), expected, equal_nan=True)


def test_bf16_is_rounded_as_pytorch_rounds_it(each_build):
    a, b = torch.randn(2, 9, 1001, generator=torch.Generator().manual_seed(0)).bfloat16()
    a[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    ours = REPLACEMENTS[torch.Tensor.add](a, b)
    torch.testing.assert_close(ours, a + b, rtol=0, atol=0, equal_nan=True)


def gated(x, weight, bias):
    return linear(swiglu(x), weight, bias, Recompute(swiglu, (x,)))


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_matmul_that_makes_its_input_again_runs_once_under_checkpointing(has_bias):
    shapes = (2, 5, 12), (4, 6), (4,)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    arguments = x, weight, bias if has_bias else None
    expected = output_and_gradients(lambda x, *own: F.linear(plain_swiglu(x), *own), arguments)
    for function in (gated, partial(checkpoint, gated, use_reentrant=False)):
        with FlopCounterMode(display=False) as counter:
            torch.testing.assert_close(output_and_gradients(function, arguments), expected)
        assert counter.get_total_flops() == 3 * 2 * 10 * 6 * 4


def model_of(config):
    weights = RandomWeights(config)
    model = weights.architecture.build()
    model.load_state_dict(weights.tensors, assign=True)
    return model


def kept_for_a_token(model, length=32):
    """How many numbers its last layer keeps for the backward pass."""
    kept, block = {}, model.blocks["1"]

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__())
    model(torch.ones(1, length, dtype=torch.long))
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(kept.values()) / 4 / length


def lean_layer(config):
    """The norms' inputs, attention's inputs, output and totals, the angles, and SwiGLU's input."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_size + config.heads
    return 2 * config.hidden_size + attention + config.head_size + 2 * config.ffn_size


PLAIN_LLAMA = LLAMA.model_copy(update={"qk_norm": False, "sliding_window": None})


def test_llamas_layer_keeps_no_output_of_a_norm_or_of_swiglu():
    assert kept_for_a_token(model_of(PLAIN_LLAMA)) == lean_layer(LLAMA)


@pytest.mark.slow
def test_nor_does_it_when_compiled():
    model = model_of(PLAIN_LLAMA)
    compile_stage(model, is_split=False)
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
        kept = kept_for_a_token(model)
    torch.compiler.reset()
    assert kept == pytest.approx(lean_layer(LLAMA), rel=0.05)


def test_without_groups_or_rotation_the_heads_are_views_of_the_projection():
    attention = model_of(CONFIG).blocks["0"].attention
    projected = torch.zeros(2, 5, 3 * CONFIG.hidden_size, requires_grad=True)
    assert all(each._base is projected for each in attention._heads(projected, None))
