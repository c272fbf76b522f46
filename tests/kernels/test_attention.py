import pytest
import torch

from snakelm.kernels import attention
from snakelm.kernels.attention import fused_attention, plain_attention, probe_attention

CPU = torch.device("cpu")


@pytest.mark.parametrize("length", [1, 17, 256, 600])
def test_the_plain_path_gives_pytorchs_output_and_gradients(length):
    inputs = torch.randn(3, 2, 3, length, 8, generator=torch.Generator().manual_seed(0))
    results = []
    for function in (plain_attention, fused_attention):
        leaves = inputs.clone().requires_grad_()
        output = function(*leaves)
        output.square().sum().backward()
        results.append((output, leaves.grad))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_probe_finds_the_cpus_kernel_and_that_it_has_no_dropout():
    assert probe_attention(CPU, torch.float32, 24) == "fused"
    assert probe_attention(CPU, torch.float32, 24, dropout=0.1) == "plain"


def missing_library(*arguments):
    raise RuntimeError("No matching libraries found for flash_attn_2_cuda*.so")


def wrong_answer(query, key, value, *options):
    return value * 1


@pytest.mark.parametrize("kernel", [missing_library, wrong_answer])
def test_the_probe_passes_over_a_broken_kernel(monkeypatch, kernel):
    monkeypatch.setattr(attention, "fused_attention", kernel)
    assert probe_attention(CPU, torch.float32, 24) == "plain"
