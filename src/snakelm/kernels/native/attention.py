"""attention.c and cached_attention.c. Tensors are [batch, heads, length, head size].

Keys and values may have fewer heads, each for a run of the queries'.
"""

from typing import Any

import torch
from torch import Tensor

from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.native import library
from snakelm.kernels.tiled_attention import by_token_like


def supports(*tensors: Tensor) -> bool:
    """It counts as a flash kernel, so `sdpa_kernel` turns it off like PyTorch's own."""
    if torch.compiler.is_compiling():
        return False
    return torch.backends.cuda.flash_sdp_enabled() and library.supports(*tensors)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, scale: float, dropout: float
) -> Tensor:
    """As `tiled_attention`, but for dropout's masks."""
    batch, heads, queries, size = query.shape
    kv_heads, keys = key.shape[1:3]
    if heads % kv_heads or not key.shape == value.shape == (batch, kv_heads, keys, size):
        raise ValueError(f"{query.shape} cannot attend to {key.shape} and {value.shape}")
    causal, context, by_offset, padding, *_ = mask
    if causal and keys != mask.past + queries:
        raise ValueError(f"{keys} keys are not those of {mask.past} tokens and {queries} more")
    if context is not None:
        context = context.long().expand(batch)
    if by_offset is not None:
        by_offset = by_offset.expand(heads, queries + keys - 1).contiguous()
    if padding is not None:
        padding = padding.expand(batch, keys).contiguous()
    if (earliest := mask.earliest_keys(range(queries), query.device)) is not None:
        earliest = earliest.long().expand(batch, queries)
    seed = torch.randint(2**32, (1,)) if dropout else None
    settings = int(causal), float(scale), float(dropout)
    return _Attend.apply(query, key, value, context, by_offset, padding, earliest, seed, settings)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.settings = arguments
        query = tensors[0]
        out, totals = by_token_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
        library.call("attend", *tensors, *ctx.settings, out, totals)
        ctx.save_for_backward(*tensors, out, totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, out, totals = ctx.saved_tensors
        query, key, value, _, by_offset, *_ = tensors
        grads = [by_token_like(each) for each in (query, key, value)]
        by_sample = None if by_offset is None else totals.new_empty(len(query), *by_offset.shape)
        grad_out = grad_out if grad_out.stride(-1) == 1 else grad_out.contiguous()
        results = out, totals, grad_out, *grads, by_sample
        library.call("attend_backward", *tensors, *ctx.settings, *results)
        return *grads, None, None if by_sample is None else by_sample.sum(0), *[None] * 4


def store_in_cache(cached: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """`cached` is [2, KV heads, slots, size]."""
    wanted = 1, cached.size(1), slots.size(0), cached.size(3)
    if not (key.shape == value.shape == wanted and key.dtype == value.dtype == cached.dtype):
        raise ValueError(f"this cache takes {cached.dtype} in the shape {wanted}, not {key.shape}")
    library.call("store_in_cache", cached, key, value, slots)


def attend_to_cache(
    query: Tensor,
    cached: Tensor,
    slots: Tensor,  # these three are a `PageTable`'s
    first: Tensor,
    last: Tensor,
    window: int | None,
    by_distance: Tensor | None,
    scale: float,
) -> Tensor:
    batch, heads, queries, size = query.shape
    fits = (batch, queries, size) == (1, slots.size(0), cached.size(3))
    if not fits or heads % cached.size(1) or slots.stride(1) != 1:
        raise ValueError(f"{query.shape} cannot attend to {slots.shape} slots of {cached.shape}")
    if by_distance is not None:
        by_distance = by_distance.expand(heads, slots.size(1)).contiguous()
    out, settings = by_token_like(query), (window or slots.size(1), by_distance, float(scale))
    library.call("attend_to_cache", query, cached, slots, first, last, *settings, out)
    return out
