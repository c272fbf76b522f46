"""Attention to a paged KV cache, whose layers are [2, KV heads, slots, head size].

Queries, keys and values are [1, heads, tokens, head size]. A CPU reads the slots where they lie.
Elsewhere each query's are gathered first, which needs no kernel but a matmul.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.attention import (
    ATTENTION,
    BIASED_ATTENTION,
    Attention,
    AttentionKind,
    attention_weights,
    takes_masks,
)
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.native import attention as native
from snakelm.kernels.native import library


class PageTable:
    """Each query sees its row of `slots` from the `first` to the `last`, inclusive."""

    def __init__(self, slots: Tensor, first: Tensor, last: Tensor) -> None:
        self.slots, self.first, self.last = slots, first, last
        self._masks: dict[int | None, Tensor] = {}  # which all layers share

    def distances(self) -> Tensor:
        """[queries, slots]: how far before the last each is."""
        return self.last[:, None] - torch.arange(self.slots.size(1), device=self.slots.device)

    def masked(self, window: int | None = None) -> Tensor:
        """[1, queries, 1, slots]."""
        if window not in self._masks:
            distances, farthest = self.distances(), self.last - self.first
            farthest = farthest if window is None else farthest.clamp(max=window - 1)
            self._masks[window] = ((distances < 0) | (distances > farthest[:, None]))[None, :, None]
        return self._masks[window]

    def gather(self, query: Tensor, cached: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As [KV heads, queries, ..., head size]. The heads that share a KV head become rows."""
        keys, values = cached[:, :, self.slots].unbind()
        return query[0].unflatten(0, (keys.size(0), -1)).transpose(1, 2), keys, values


def store(cached: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    if library.supports(key, value):
        native.store_in_cache(cached, key, value, slots)
    else:
        cached[0].index_copy_(1, slots, key[0])
        cached[1].index_copy_(1, slots, value[0])


def attend(
    query: Tensor,
    cached: Tensor,
    pages: PageTable,
    kind: AttentionKind,
    window: int | None = None,
    headroom: int = 1,
    upcast: bool = False,
) -> Tensor:
    size = query.size(3)
    if kind == "fused" and native.supports(query):
        seen = pages.slots, pages.first, pages.last
        return native.attend_to_cache(query, cached, *seen, window, None, size**-0.5)
    rows, keys, values = pages.gather(query, cached)
    if kind == "fused" and takes_masks(query.device, query.dtype, size):
        return _by_head(F.scaled_dot_product_attention(rows, keys, values, ~pages.masked(window)))
    return _by_head(attention_weights(rows, keys, pages.masked(window), headroom, upcast) @ values)


def attend_unscaled(
    query: Tensor,
    cached: Tensor,
    pages: PageTable,
    kind: AttentionKind,
    by_distance: Tensor | None = None,  # [heads, slots]: a bias on the scores
) -> Tensor:
    """T5's kind, with a KV head for each of the queries'."""
    if kind == "fused" and native.supports(query):
        seen = pages.slots, pages.first, pages.last
        return native.attend_to_cache(query, cached, *seen, None, by_distance, 1.0)
    bias = query.new_zeros(())
    if by_distance is not None:
        bias = by_distance[:, pages.distances().clamp_(min=0)][:, :, None]
    bias = torch.where(pages.masked(), -torch.inf, bias)
    return _by_head(BIASED_ATTENTION[kind](*pages.gather(query, cached), bias, 0.0))


def for_chunk(kind: AttentionKind, query: Tensor, mask: AttentionMask) -> Attention:
    """After a sequence's first chunk, PyTorch's kernel would need to take a mask."""
    needs_mask = kind == "fused" and mask.past and not native.supports(query)
    lacks_it = needs_mask and not takes_masks(query.device, query.dtype, query.size(3))
    return ATTENTION["plain" if lacks_it else kind]


def _by_head(rows: Tensor) -> Tensor:
    """From the layout of `PageTable.gather`, and stored by token."""
    return rows.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]
