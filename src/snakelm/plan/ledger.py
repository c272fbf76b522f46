"""Bytes that come and go, by kind, and what they were at their highest."""

from operator import add
from typing import Literal, get_args

Kind = Literal[
    "master_weights",
    "working_weights",
    "gradients",
    "optimizer",
    "activations",
    "temporaries",
    "buffers",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
_COLUMNS = {kind: column for column, kind in enumerate(KINDS)}


class Ledger:
    """It counts from its own start, so that a layer's is worked out once and replayed for all."""

    def __init__(self) -> None:
        self._held, self._at_peak = [0] * len(KINDS), [0] * len(KINDS)
        self._total = self._peak = 0

    def add(self, kind: Kind, size: int) -> None:
        self._held[_COLUMNS[kind]] += size
        self._total += size
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, self._held.copy()

    def free(self, kind: Kind, size: int) -> None:
        self.add(kind, -size)

    def borrow(self, kind: Kind, size: int) -> None:
        self.add(kind, size)
        self.free(kind, size)

    def replay(self, other: "Ledger", times: int = 1) -> None:
        if times < 1:
            return
        before = times - 1 if other._total > 0 else 0  # the turns before the highest
        if (peak := self._total + before * other._total + other._peak) > self._peak:
            start = self._after(other, before)
            self._peak, self._at_peak = peak, list(map(add, start, other._at_peak))
        self._held = self._after(other, times)
        self._total += times * other._total

    def at_peak(self) -> dict[str, int]:
        return dict(zip(KINDS, self._at_peak, strict=True))

    def _after(self, other: "Ledger", times: int) -> list[int]:
        return [own + times * change for own, change in zip(self._held, other._held, strict=True)]
