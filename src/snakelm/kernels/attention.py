"""Attention: PyTorch's fused kernel, and a plain path for devices without one."""

import warnings
from collections.abc import Callable
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

AttentionKind = Literal["fused", "plain"]

QUERY_TILE = 256


class Attention(Protocol):
    def __call__(
        self,
        query: Tensor,  # all three are [batch, heads, length, head size]
        key: Tensor,
        value: Tensor,
        dropout: float = 0.0,
        context: Tensor | None = None,
        headroom: int = 1,
    ) -> Tensor:
        """A token sees those before it, and the first `context[row]` wherever they are.

        Scores may be `headroom` times larger than the tensors' type can hold.
        """


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    context: Tensor | None = None,
    headroom: int = 1,  # the kernels keep scores in fp32
) -> Tensor:
    if context is None:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
    slots = torch.arange(query.size(2), device=query.device)
    return F.scaled_dot_product_attention(
        query, key, value, ~_unseen(slots, slots, context), dropout
    )


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    context: Tensor | None = None,
    headroom: int = 1,
) -> Tensor:
    """Matrix products and a softmax. Without a context, a tile of queries meets no later keys."""
    length = query.size(2)
    slots = torch.arange(length, device=query.device)
    tiles = []
    for start in range(0, length, QUERY_TILE):
        tile = slice(start, start + QUERY_TILE)
        keys = slice(tile.stop if context is None else length)
        unseen = _unseen(slots[tile], slots[keys], context)
        weights = attention_weights(query[:, :, tile], key[:, :, keys], unseen, headroom)
        tiles.append(F.dropout(weights, dropout) @ value[:, :, keys])
    return torch.cat(tiles, 2)


def attention_weights(query: Tensor, key: Tensor, unseen: Tensor | None, headroom: int) -> Tensor:
    headroom = headroom if query.dtype == torch.float16 else 1
    scores = (query * (query.size(3) ** -0.5 / headroom)) @ key.mT  # scaled first, to stay in range
    if headroom > 1:
        scores = scores.float() * headroom
    if unseen is not None:
        scores.masked_fill_(unseen, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype)


def _unseen(queries: Tensor, keys: Tensor, context: Tensor | None) -> Tensor:
    later = keys > queries[:, None]
    return later if context is None else later & (keys >= context[:, None, None, None])


ATTENTION: dict[AttentionKind, Attention] = {"fused": fused_attention, "plain": plain_attention}

# T5's kind: (query, key, value, bias, dropout). Scores are not scaled, and the bias, which
# broadcasts to [batch, heads, queries, keys], is also the mask.
BiasedAttention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def fused_biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float = 0.0
) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=1.0)


def plain_biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float = 0.0
) -> Tensor:
    weights = (query @ key.mT).add_(bias).softmax(-1, dtype=torch.float32).to(query.dtype)
    return F.dropout(weights, dropout) @ value


BIASED_ATTENTION: dict[AttentionKind, BiasedAttention] = {
    "fused": fused_biased_attention,
    "plain": plain_biased_attention,
}


def probe_attention(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    dropout: float = 0.0,
    has_context: bool = False,
    biased: bool = False,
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
        context = torch.tensor([5], device=device) if has_context else None
        try:
            with sdpa_kernel(kernels):
                if biased:
                    return _probe_biased(query / head_size**0.5, key, value, dropout)
                fused_attention(query, key, value, dropout, context).sum().backward()
                F.scaled_dot_product_attention(query[:, :, :1], key, value)  # as in decoding
                output = fused_attention(query, key, value, 0.0, context)
        except (RuntimeError, ImportError, OSError):
            return "plain"
        agrees = torch.allclose(output, plain_attention(query, key, value, 0.0, context), atol=0.05)
    return "fused" if agrees else "plain"


def _probe_biased(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> AttentionKind:
    """The bias is learned, and few kernels give its gradient."""
    bias = (query @ value.mT).detach().requires_grad_()
    fused_biased_attention(query, key, value, bias, dropout).sum().backward()
    fused, plain = (attend(query, key, value, bias, 0.0) for attend in BIASED_ATTENTION.values())
    return "fused" if torch.allclose(fused, plain, atol=0.05) else "plain"
