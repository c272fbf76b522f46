from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_oracle import GROUPED, KINDS, assert_like_textbook, problem
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tensor_memory import following_storages
from snakelm.kernels import attention
from snakelm.kernels.attention import fused_attention, plain_attention
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.native.attention import attend
from snakelm.kernels.tiled_attention import tiled_attention

SHAPES = [(1, 8), (17, 5), (64, 64), (300, 24), (50, 40), (50, 48)]  # length and head size
CPU = torch.device("cpu")


@pytest.mark.parametrize("length", [1, 17, 256, 600])
def test_the_plain_path_gives_pytorchs_output_and_gradients(length):
    inputs = torch.randn(3, 2, 3, length, 8, generator=torch.Generator().manual_seed(0))
    results = []
    for function in (plain_attention, partial(F.scaled_dot_product_attention, is_causal=True)):
        leaves = inputs.clone().requires_grad_()
        output = function(*leaves)
        output.square().sum().backward()
        results.append((output, leaves.grad))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def check_kernel(kernel, kind):
    cases = [(*shape, torch.float32) for shape in SHAPES]
    for case in (*cases, (70, 24, torch.float16), (70, 24, torch.bfloat16)):
        inputs = problem(kind, *case)
        assert_like_textbook(kernel(*inputs, 0.2, 0.0), *inputs, 0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_tiles_give_the_textbooks_output_and_gradients(kind):
    check_kernel(tiled_attention, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_in_c_gives_the_textbooks_output_and_gradients(each_build, kind):
    check_kernel(attend, kind)


@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("takes_groups", [True, False])
def test_pytorchs_kernel_gives_the_textbooks_output_and_gradients(monkeypatch, kind, takes_groups):
    monkeypatch.setenv("SNAKELM_NATIVE", "0")
    monkeypatch.setattr(attention, "takes_groups", lambda *_: takes_groups)
    query, key, value, mask = inputs = problem(kind, 70, 16)
    assert_like_textbook(fused_attention(query, key, value, 0.0, mask), *inputs, 0.25)


@pytest.mark.parametrize("kernel", [tiled_attention, attend])
@pytest.mark.parametrize("kv_heads", [3, 1])
def test_dropout_is_fair_and_the_backward_pass_has_the_same_mask(each_build, kernel, kv_heads):
    length = 270
    query, key, value, mask = problem("encoder", length, length)
    key, value = key[:, :kv_heads], value[:, :kv_heads]

    def attended(value, seed=0):
        torch.manual_seed(seed)
        return kernel(query, key, value, mask, 0.02, 0.25)

    identity = torch.eye(length).expand_as(value)  # then the output is the weights
    kept = attended(identity) > 0
    masks = [kept[0, 0], kept[0, 1], kept[0, 0].roll(1, 0), kept[0, 0].roll(1, 1), kept[0, 0].T]
    masks.append(attended(identity, seed=1)[0, 0] > 0)
    for other in masks[1:]:  # each is independent of the first
        assert (other & masks[0]).float().mean() == pytest.approx(0.75**2, abs=0.01)
    assert_like_textbook(attended(value), query, key, value, mask, 0.02, kept / 0.75)


@pytest.mark.parametrize("kind", ["causal", "context", "encoder"])
def test_tiles_need_memory_linear_in_the_length(kind):
    def peak(length):
        inputs = problem(kind, length, 4)
        with following_storages() as storages:
            tiled_attention(*inputs, 1.0, 0.1).sum().backward()
        return storages.peak

    assert peak(1024) <= 2 * peak(512)


@pytest.mark.parametrize(("context", "tiles"), [(None, 1 + 2 + 3 + 4), (768, 3 + 3 + 3 + 4)])
def test_tiles_skip_the_keys_that_no_query_sees(context, tiles):
    heads, mask = (
        torch.ones(1, 1, 1024, 4),
        AttentionMask(True, context and torch.tensor([context])),
    )
    with FlopCounterMode(display=False) as counter:
        tiled_attention(heads, heads, heads, mask, 1.0)
    assert counter.get_total_flops() == tiles * 4 * 256**2 * 4


def test_tiles_skip_the_keys_before_a_window_and_repeat_no_kv_head():
    query, key = torch.ones(1, 8, 1024, 4), torch.ones(1, 2, 1024, 4)
    with FlopCounterMode(display=False) as counter:
        output = tiled_attention(
            query.requires_grad_(), key, key, AttentionMask(True, window=257), 1.0
        )
    assert counter.get_total_flops() == (1 + 2 + 2 + 2) * 8 * 4 * 256**2 * 4
    assert [each.shape for each in output.grad_fn.saved_tensors[1:3]] == [key.shape] * 2


@pytest.mark.parametrize("kind", ["window", "documents"])
def test_the_kernel_in_c_never_reads_a_block_that_is_wholly_hidden(each_build, kind):
    """A weight of 0 would still pass a NaN on."""
    query, key, value, mask = problem(kind, 600, 8)
    value.detach()[:, :, :50] = torch.nan
    output = attend(query, key, value, mask, 0.2, 0.0)
    (gradient,) = torch.autograd.grad(output, query, torch.ones_like(output))
    assert output[:, :, 448:].isfinite().all() and gradient[:, :, 448:].isfinite().all()
