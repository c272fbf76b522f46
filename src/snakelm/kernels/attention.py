"""Causal attention: PyTorch's fused kernel, and a plain path for devices without one."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# (query, key, value, dropout probability) -> output. Tensors are [batch, heads, length, head size].
Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]
AttentionKind = Literal["fused", "plain"]

QUERY_TILE = 256


def fused_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    """Matrix products and a softmax. Each tile of queries meets only the keys that it may see."""
    length = query.size(2)
    query = query * query.size(3) ** -0.5  # before the product, which keeps fp16 in range
    positions = torch.arange(length, device=query.device)
    tiles = []
    for start in range(0, length, QUERY_TILE):
        stop = min(start + QUERY_TILE, length)
        scores = query[:, :, start:stop] @ key[:, :, :stop].mT
        scores.masked_fill_(positions[:stop] > positions[start:stop, None], -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        tiles.append(F.dropout(weights, dropout) @ value[:, :, :stop])
    return torch.cat(tiles, 2)


ATTENTION: dict[AttentionKind, Attention] = {"fused": fused_attention, "plain": plain_attention}


def probe_attention(
    device: torch.device, dtype: torch.dtype, head_size: int, dropout: float = 0.0
) -> AttentionKind:
    """Choose the fused kernel if one runs here, forwards and backwards, with the right answer.

    Some vendor builds raise an error instead of falling back, so only a trial tells.
    """
    noise = torch.randn(3, 1, 2, 16, head_size, generator=torch.Generator().manual_seed(0))
    kernels = [
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    ]
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        query, key, value = noise.to(device, dtype, copy=True).requires_grad_()
        try:
            with sdpa_kernel(kernels):
                fused_attention(query, key, value, dropout).sum().backward()
                output = fused_attention(query, key, value)
        except (RuntimeError, ImportError, OSError):
            return "plain"
        agrees = torch.allclose(output, plain_attention(query, key, value), atol=0.05)
    return "fused" if agrees else "plain"
