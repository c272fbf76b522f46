"""Attention from matmuls and a softmax alone, in memory linear in the length.

A tile of queries meets only the keys that it can see. The backward pass makes its weights again.
The query heads that share a KV head are further rows of one matmul, so it is never repeated.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from snakelm.kernels import QUERY_TILE
from snakelm.kernels.mask import AttentionMask, add_bias_gradient_
from snakelm.kernels.private import softmax_backward, uncompiled


def tiled_attention(
    query: Tensor,  # all three are [batch, heads, length, head size]
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    scale: float,
    dropout: float = 0.0,
    headroom: int = 1,  # how many times larger than fp16 can hold the scores may be
    upcast: bool = False,  # whether the matmul that makes them is in fp32
) -> Tensor:
    apply = _apply_uncompiled if torch.compiler.is_compiling() else _Tiled.apply
    return apply(query, key, value, mask.by_offset, mask, scale, dropout, headroom, upcast)


@uncompiled  # its first call imports the compiler, which is slow
def _apply_uncompiled(*arguments: Any) -> Tensor:
    """The compiler would unroll the tiles, and go through them again for each context."""
    return _Tiled.apply(*arguments)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        by_offset: Tensor | None,
        mask: AttentionMask,
        scale: float,
        dropout: float,
        headroom: int,
        upcast: bool,
    ) -> Tensor:
        headroom = int(headroom) if query.dtype == torch.float16 else 1
        ctx.settings = mask._replace(by_offset=None), scale, dropout, headroom, upcast
        ctx.generator = default_generator(query.device).clone_state() if dropout else None
        # Scaled first, to stay in range. Dense, so that no matmul has to copy its part of them.
        query = torch.mul(query, scale / headroom, out=query.new_empty(query.shape))
        key, value = key.contiguous(), value.contiguous()
        ctx.save_for_backward(query, key, value, by_offset)

        out = by_token_like(query)
        for rows, columns in _tiles(query, key, mask):
            tile, seen = _index(rows), _index(columns)
            weights = _weights(query, key[seen], mask, rows, columns, headroom, upcast)
            if dropout:
                weights.mul_(_kept(weights, dropout, None))
            torch.div((weights @ value[seen]).view_as(out[tile]), 1 - dropout, out=out[tile])
            del weights
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, by_offset = ctx.saved_tensors
        mask, scale, dropout, headroom, upcast = ctx.settings
        mask = mask._replace(by_offset=by_offset)
        generator = ctx.generator.clone_state() if dropout else None
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
        grad_bias = None if by_offset is None else torch.zeros_like(by_offset, dtype=torch.float32)

        for rows, columns in _tiles(query, key, mask):
            tile, seen = _index(rows), _index(columns)
            weights = _weights(query, key[seen], mask, rows, columns, headroom, upcast)
            grad_tile = by_kv_head((grad_out[tile] / (1 - dropout)).contiguous(), key)
            grad_scores = grad_tile @ value[seen].mT  # of the weights, at first
            if dropout:
                kept = _kept(weights, dropout, generator)
                grad_scores.mul_(kept)
            grad_scores = softmax_backward(grad_scores, weights)
            if dropout:
                weights.mul_(kept)
            _add_matmul_(grad_value[seen], weights.mT, grad_tile)
            _add_matmul_(grad_key[seen], grad_scores.mT, by_kv_head(query[tile], key), headroom)
            _add_matmul_(grad_tile.zero_(), grad_scores, key[seen], scale)
            grad_query[tile] = grad_tile.view_as(query[tile])
            del weights
            if grad_bias is not None:
                by_head = grad_scores.sum(0).view(query.size(1), len(rows), -1)
                add_bias_gradient_(grad_bias, by_head, rows, query.size(2))
            del grad_scores
        return grad_query, grad_key, grad_value, grad_bias, *[None] * 5


def by_token_like(heads: Tensor) -> Tensor:
    """Room for [batch, heads, length, size], stored so that joining the heads copies nothing."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


def by_kv_head(query: Tensor, key: Tensor) -> Tensor:
    """[batch, KV heads, the rows of all the query heads that read one, size]."""
    return query.unflatten(1, (key.size(1), -1)).flatten(2, 3)


def scores_of(query: Tensor, key: Tensor, headroom: int, upcast: bool) -> Tensor:
    """`query` has been scaled, and divided by `headroom`."""
    scores = query.float() @ key.float().mT if upcast else query @ key.mT
    return scores.float().mul_(headroom) if headroom > 1 else scores


def _tiles(query: Tensor, key: Tensor, mask: AttentionMask) -> Iterator[tuple[range, range]]:
    """Each tile's queries, and the keys that they can see."""
    for start in range(0, query.size(2), QUERY_TILE):
        rows = range(start, min(start + QUERY_TILE, query.size(2)))
        first = mask.beginning(rows) if mask.by_offset is None else 0  # as `AttentionMask.bias`
        yield rows, range(first, mask.reach(rows, key.size(2)))


def _index(positions: range) -> tuple[slice, ...]:
    return slice(None), slice(None), slice(positions.start, positions.stop)


def _weights(
    query: Tensor,
    key: Tensor,
    mask: AttentionMask,
    rows: range,
    columns: range,
    headroom: int,
    upcast: bool,
) -> Tensor:
    """`key` has just these columns. The result is laid out `by_kv_head`."""
    scores = scores_of(by_kv_head(query[_index(rows)], key), key, headroom, upcast)
    scores = scores.view(*query.shape[:2], len(rows), len(columns))
    if mask.by_offset is not None:
        scores += mask.bias(rows, query.size(2), columns.stop)
    if mask.padding is not None:
        scores += mask.padding[:, None, None, columns.start : columns.stop]
    if mask.causal:
        # Otherwise the whole tile sees the keys before its own.
        first = columns.start if mask.hides_earlier_keys else mask.past + rows.start
        masked = mask.masked(rows, range(first, columns.stop), scores.device)
        scores[..., first - columns.start :].masked_fill_(masked, -torch.inf)
    scores = scores.softmax(-1)  # its sums are in fp32, whatever the type
    return by_kv_head(scores.to(query.dtype), key)


def _kept(weights: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    return torch.empty_like(weights, dtype=torch.bool).bernoulli_(1 - dropout, generator=generator)


def _add_matmul_(total: Tensor, left: Tensor, right: Tensor, factor: float = 1) -> None:
    batched = total.view(-1, *total.shape[2:])
    batched.baddbmm_(left.flatten(0, 1), right.flatten(0, 1), alpha=factor)
