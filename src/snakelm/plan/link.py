"""How long collectives take over one link."""

import math
from dataclasses import dataclass, replace

from snakelm.hardware.diagnosis import Collective, Lockstep


@dataclass(frozen=True)
class Link:
    """A collective's `size` is the bytes of the whole tensor."""

    bytes_per_second: float  # on the bus
    step_seconds: float  # the latency of an all-reduce, for each doubling of its ranks
    is_gloo: bool = False
    lockstep: Lockstep | None = None  # where the doctor timed each of gloo's collectives
    users: int = 1  # the groups of ranks that share it

    def shared(self, users: int) -> "Link":
        return replace(self, bytes_per_second=self.bytes_per_second / users, users=users)

    def all_reduce(self, size: float, ranks: int) -> float:
        return self._timed("all_reduce", size, ranks) or self._ring(2 * size, ranks)

    def gather(self, size: float, ranks: int) -> float:
        return self._timed("all_gather", size, ranks) or self._ring(size, ranks)

    def reduce_scatter(self, size: float, ranks: int) -> float:
        """Gloo makes an all-reduce, and keeps a part."""
        traffic = 2 * size if self.is_gloo else size
        return self._timed("reduce_scatter", size, ranks) or self._ring(traffic, ranks)

    def send(self, size: float) -> float:
        """From each rank: to the next stage, or to all the others in an all-to-all."""
        direct = self.step_seconds + size / self.bytes_per_second
        return self._timed("all_to_all", 2 * size, 2) or direct

    def _ring(self, size: float, ranks: int) -> float:
        traffic = size * (ranks - 1) / ranks
        return self.step_seconds * math.log2(ranks) + traffic / self.bytes_per_second

    def _timed(self, kind: Collective, size: float, ranks: int) -> float | None:
        if self.lockstep is None:
            return None
        seconds, per_byte = self.lockstep.exchanges[kind]
        return (ranks - 1) * (seconds + size / ranks * per_byte * self.users)
