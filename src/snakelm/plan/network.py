"""Which links the collectives along a layout's axes cross."""

import math
from collections.abc import Sequence

from snakelm.config import ParallelConfig
from snakelm.config.parallel import Axis
from snakelm.plan.link import Link
from snakelm.plan.rates import Rates


class Network:
    """A group is the ranks that differ only on some axes. All groups use the links at once."""

    def __init__(self, rates: Rates, layout: ParallelConfig) -> None:
        self._rates, self._axes = rates, layout.axes
        self._on_a_node = rates.machine.ranks_per_node(layout.ranks, layout.tensor)

    def ranks(self, axes: Sequence[Axis]) -> int:
        return math.prod(self._axes[axis] for axis in axes)

    def link(self, axes: Sequence[Axis]) -> Link:
        """For a ring, which enters and leaves each node once."""
        near = self._in_one_node(axes)
        if near == self.ranks(axes):
            return self._rates.within_node
        link = self._rates.between_nodes.shared(self._on_a_node // near)
        if self._on_a_node == 1:
            return link
        return min(link, self._rates.within_node, key=lambda each: each.bytes_per_second)

    def all_to_all(self, axes: Sequence[Axis], size: float) -> float:
        """Each rank has `size` bytes, in equal parts. Every part for another node crosses over."""
        ranks, near, rates = self.ranks(axes), self._in_one_node(axes), self._rates
        within = rates.within_node.send(size * (near - 1) / ranks) if near > 1 else 0.0
        if near == ranks:
            return within
        own = rates.between_nodes.shared(self._on_a_node)
        return max(within, own.send(size * (ranks - near) / ranks))

    def _in_one_node(self, axes: Sequence[Axis]) -> int:
        """A group's ranks. Where a node's edge cuts groups unevenly, the fewest."""
        near, room = 1, self._on_a_node
        for axis, size in reversed(self._axes.items()):
            if room % size:
                return near * (math.gcd(room, size) if axis in axes else 1)
            near, room = near * (size if axis in axes else 1), room // size
        return near
