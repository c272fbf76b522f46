"""The keys and values of a batch of sequences of unequal length."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.attention import ATTENTION, AttentionKind


class KVCache:
    """First the prompts are fed, padded on the right. After each `advance`, one token each is.

    A token's slot is its position. So the prompts need causal attention and no other mask, and
    the padding after a short prompt is overwritten before anything can see it.
    """

    def __init__(
        self, lengths: Sequence[int], capacity: int, attention: AttentionKind, device: torch.device
    ) -> None:
        self._capacity, self._attention = capacity, attention
        self._slots = torch.arange(capacity, device=device)
        self._rows = torch.arange(len(lengths), device=device)[:, None]
        self._newest = torch.tensor(lengths, device=device)[:, None] - 1
        self._filled = max(lengths)  # kept on the host, which must not wait for the device
        self._unequal = min(lengths) < max(lengths)
        self._unseen: Tensor | None = None
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.positions = self._slots[None, : self._filled]

    def advance(self) -> None:
        # A sequence that has used up its positions idles in the last one while the others go on.
        self.positions = self._newest = (self._newest + 1).clamp_(max=self._capacity - 1)
        self._filled = min(self._filled + 1, self._capacity)
        if self._unequal:
            self._unseen = (self._slots[: self._filled] > self._newest)[:, None, None]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, headroom: int = 1
    ) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = self._allocate(key), self._allocate(value)
            return ATTENTION[self._attention](query, key, value, 0.0)
        keys, values = self._layers[layer]
        keys[self._rows, :, self._newest] = key.transpose(1, 2)
        values[self._rows, :, self._newest] = value.transpose(1, 2)
        return self._attend_once(query, keys[:, :, : self._filled], values[:, :, : self._filled])

    def _allocate(self, prompts: Tensor) -> Tensor:
        """Room for the whole generation. It is zeroed, since a masked NaN would still spread."""
        batch, heads, length, size = prompts.shape
        room = prompts.new_zeros(batch, heads, self._capacity, size)
        room[:, :, :length] = prompts
        return room

    def _attend_once(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # On an accelerator a mask needs another fused kernel than the one that the probe tried.
        if self._attention == "fused" and (self._unseen is None or query.is_cpu):
            seen = None if self._unseen is None else ~self._unseen
            return F.scaled_dot_product_attention(query, keys, values, seen)
        scores = (query * query.size(3) ** -0.5) @ keys.mT
        if self._unseen is not None:
            scores.masked_fill_(self._unseen, -torch.inf)
        return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
