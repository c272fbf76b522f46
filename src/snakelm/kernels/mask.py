"""Which keys a query sees, and what is added to its scores, in memory linear in the length."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionMask(NamedTuple):
    causal: bool = False  # a query sees no later key,
    context: Tensor | None = None  # [batch]: but for so many at the start. Best kept on the host
    by_offset: Tensor | None = None  # [heads, queries + keys - 1], from the least key - query
    padding: Tensor | None = None  # [batch, keys]: 0, or -inf to hide a key
    window: int | None = None  # a causal query sees at most so many keys, its own included,
    starts: Tensor | None = None  # [batch, queries]: and none before this, its document's first
    past: int = 0  # keys before the first query's own, in a causal mask without a bias

    @property
    def hides_earlier_keys(self) -> bool:
        return self.window is not None or self.starts is not None

    def within(self, length: int) -> "AttentionMask":
        """Without a window that hides nothing of a sequence so long."""
        is_idle = self.window is not None and self.window >= self.past + length
        return self._replace(window=None) if is_idle else self

    def earliest_keys(self, rows: range, device: torch.device) -> Tensor | None:
        """The first key that each of these queries sees: [rows] or [batch, rows]. It may be < 0."""
        starts = None if self.starts is None else self.starts[:, rows.start : rows.stop]
        if self.window is None:
            return starts
        in_window = torch.arange(rows.start, rows.stop, device=device) + self.past - self.window + 1
        return in_window if starts is None else starts.maximum(in_window)

    def beginning(self, rows: range) -> int:
        """The first key that these queries can see, as far as the host knows."""
        return 0 if self.window is None else max(0, self.past + rows.start - self.window + 1)

    def reach(self, rows: range, keys: int) -> int:
        """The key after the last."""
        if not self.causal or (self.context is not None and not self.context.is_cpu):
            return keys
        contexts = [] if self.context is None else self.context.tolist()
        return min(max([self.past + rows.stop, *contexts]), keys)

    def masked(self, rows: range, columns: range, device: torch.device) -> Tensor:
        """Of a causal mask: [rows, columns], or [batch, 1, rows, columns]."""
        keys = torch.arange(columns.start, columns.stop, device=device)
        queries = torch.arange(self.past + rows.start, self.past + rows.stop, device=device)
        masked = keys > queries[:, None]
        if self.context is not None:
            context = self.context.to(device, non_blocking=True)
            masked = masked & (keys >= context[:, None, None, None])
        if (earliest := self.earliest_keys(rows, device)) is not None:
            too_early = keys < earliest[..., None]
            masked = masked | (too_early if self.starts is None else too_early[:, None])
        return masked

    def bias(self, rows: range, queries: int, keys: int) -> Tensor:
        """[heads, rows, keys], for some of the queries and the first keys."""
        assert self.by_offset is not None
        near = self.by_offset[:, queries - rows.stop : queries - rows.start + keys - 1]
        return near.unfold(1, keys, 1).flip(1)

    def dense_bias(self, queries: int, keys: int) -> Tensor:
        """All of it as one bias, which broadcasts to [batch, heads, queries, keys]."""
        terms = [] if self.padding is None else [self.padding[:, None, None]]
        if self.by_offset is not None:
            terms.append(self.bias(range(queries), queries, keys)[None])
        bias = sum(terms[1:], terms[0])
        if not self.causal:
            return bias
        return bias.masked_fill(self.masked(range(queries), range(keys), bias.device), -torch.inf)


CAUSAL = AttentionMask(True)


def add_bias_gradient_(total: Tensor, gradient: Tensor, rows: range, queries: int) -> None:
    """From the gradient of `AttentionMask.bias`, to that of `by_offset`."""
    count, keys = gradient.shape[1:]
    # Read in rows that are one shorter, each row moves one further, and diagonals become columns.
    skewed = F.pad(gradient.flip(1), (0, count)).flatten(1)[:, :-count].unflatten(1, (count, -1))
    total.narrow(1, queries - rows.stop, count + keys - 1).add_(skewed.sum(1, dtype=total.dtype))
