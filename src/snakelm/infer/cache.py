"""A paged KV cache, and one step's view of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snakelm.infer import batch_inputs
from snakelm.infer.batch_inputs import INDEX, SEEN, SOURCE_LENGTH, Span
from snakelm.kernels import paged_attention
from snakelm.kernels.attention import AttentionKind
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.paged_attention import PageTable


class KVCache:
    """A page is one token's slot. Padding goes to a spare one, after the last."""

    def __init__(self, slots: int, attention: AttentionKind) -> None:
        self.spare_slot, self.attention = slots, attention
        self.layers: dict[int, Tensor] = {}  # [2, KV heads, slots, head size]

    @property
    def slot_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers.values()) // (self.spare_slot + 1)

    def store(self, layer: int, key: Tensor, value: Tensor, slots: Tensor) -> None:
        if layer not in self.layers:
            shape = 2, key.size(1), self.spare_slot + 1, key.size(3)
            # In a `CpuGraph`, `new_empty` would give memory that each replay overwrites.
            self.layers[layer] = torch.empty(shape, dtype=key.dtype, device=key.device)
        paged_attention.store(self.layers[layer], key, value, slots)


class Batch:
    """One step's tokens as a single row, and the `Cache` or `PairCache` that a model gets for them.

    First come any sources, padded. Then the tokens of `rows`, which each attend by themselves, and
    last the chunks of prompts. With `rows` alone, everything follows from that tensor on the
    device, so a CUDA graph stays right when it changes in place.
    """

    def __init__(
        self,
        cache: KVCache,
        rows: Tensor,  # see `token_rows`
        chunks: Sequence[Span] = (),
        sources: Sequence[Span] = (),
    ) -> None:
        def on_device(numbers: np.ndarray) -> Tensor:
            return torch.from_numpy(numbers).to(rows.device)

        self._cache, self._singles, self.longest = cache, rows.size(0), rows.size(1) - SEEN
        self._own = PageTable(rows[:, SEEN:], rows[:, SOURCE_LENGTH], rows[:, INDEX])
        self._of_source: PageTable | None = None
        # A chunk that begins its sequence has all its keys at hand.
        self._chunks = [(s, on_device(s.slots) if s.indices.start else None) for s in chunks]
        fed = rows[:, :SOURCE_LENGTH]
        if chunks:
            fed = torch.cat([fed, on_device(batch_inputs.chunk_rows(chunks))])
        self.tokens, self.positions, self._slots = fed.T[:, None].unbind()
        self.source_mask: Tensor | None = None
        if sources:
            ids, slots = on_device(batch_inputs.source_rows(sources, cache.spare_slot))
            self.tokens = torch.cat([ids.view(1, -1), self.tokens], 1)
            self.source_mask, self._source_slots = slots != cache.spare_slot, slots.flatten()

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None = None,
        headroom: int = 1,
        upcast: bool = False,
    ) -> Tensor:
        self._cache.store(layer, key, value, self._slots[0])
        cached, kind, start = self._cache.layers[layer], self._cache.attention, self._singles
        parts = []
        if start:
            parts.append(
                paged_attention.attend(
                    query[:, :, :start], cached, self._own, kind, window, headroom, upcast
                )
            )
        for span, slots in self._chunks:
            own, *seen = (each.narrow(2, start, len(span.ids)) for each in (query, key, value))
            past, context = span.indices.start, span.prefix.context
            both_ways = torch.tensor([context]) if context > past else None
            mask = AttentionMask(True, both_ways, window=window, past=past)
            if slots is not None:
                seen = list(cached.index_select(2, slots).chunk(2))
            attend = paged_attention.for_chunk(kind, own, mask)
            parts.append(attend(own, seen[0], seen[1], 0.0, mask, headroom, upcast))
            start += len(span.ids)
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)

    def attend_to_target(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, by_distance: Tensor
    ) -> Tensor:
        self._cache.store(layer, key, value, self._slots[0])
        cached, kind = self._cache.layers[layer], self._cache.attention
        return paged_attention.attend_unscaled(query, cached, self._own, kind, by_distance)

    def store_source(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._cache.store(layer, key, value, self._source_slots)

    def attend_to_source(self, layer: int, query: Tensor) -> Tensor:
        if self._of_source is None:
            slots, first = self._own.slots, self._own.first
            self._of_source = PageTable(slots, torch.zeros_like(first), first - 1)
        cached, kind = self._cache.layers[layer], self._cache.attention
        return paged_attention.attend_unscaled(query, cached, self._of_source, kind)
