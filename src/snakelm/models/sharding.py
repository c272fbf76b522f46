"""A weight's entry in the sharding table, and the parts of it that ranks hold."""

import math
from dataclasses import dataclass

# A part of a whole weight: the indices that it covers on each axis.
Box = tuple[range, ...]


def share_of(indices: range, parts: int, part: int) -> range:
    """One of `parts` equal runs of `indices`. As in `torch.chunk`, the last ones may fall short."""
    size = math.ceil(len(indices) / parts)
    return indices[part * size : (part + 1) * size]


def overlap(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def slices_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """The index that finds `inner` in a tensor that holds `outer`."""
    return tuple(
        slice(i.start - o.start, i.stop - o.start) for o, i in zip(outer, inner, strict=True)
    )


@dataclass(frozen=True)
class Fused:
    """Several projections in one weight. Its rows are ordered [group, segment, row].

    QKV has a group for each KV head: the queries that read it, then its key, then its value. So an
    even cut by a divisor of `groups` leaves each rank whole heads.
    """

    segments: tuple[int, ...]  # the rows of each, in one group
    groups: int


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]  # linear layers are [out, in]
    axis: int | None = None  # which tensor-parallel ranks split; None if each has a copy
    fused: Fused | None = None
    tied: bool = False  # held by the first and the last pipeline stage
    mean: float = 0.0  # of the initial values
    std: float = 0.0
    real_rows: int | None = None  # where padding begins, if there is any
    trained_rows: int | None = None  # if no sample reaches the later ones. Those do not decay
    layers: range | None = None  # that share it. Each stage with one of them holds a copy
    quantizable: bool = False
    hidden: bool = False  # a matrix inside a layer, and no table or output layer. Muon takes those
    partial_gradient: bool = False  # each tensor-parallel rank's copy gets only a part of it
    of_expert: bool = False  # then only one rank of an expert-parallel group holds it

    @property
    def whole(self) -> Box:
        return tuple(range(size) for size in self.shape)

    def box(self, tensor_ranks: int, tensor_rank: int) -> Box:
        """The part that one tensor-parallel rank holds."""
        return tuple(
            share_of(indices, tensor_ranks, tensor_rank) if axis == self.axis else indices
            for axis, indices in enumerate(self.whole)
        )

    def local_shape(self, tensor_ranks: int) -> list[int]:
        """On the first tensor-parallel rank, whose part is never the smaller."""
        return [len(indices) for indices in self.box(tensor_ranks, 0)]


Weights = dict[str, Weight]  # by parameter name


def under(module: str, weights: Weights) -> Weights:
    return {f"{module}.{name}": weight for name, weight in weights.items()}
