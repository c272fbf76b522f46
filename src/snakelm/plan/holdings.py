"""Which weights each pipeline stage holds, and how much of them falls to one rank."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from snakelm.models import Architecture, Weight
from snakelm.parallel.stages import split_for_training


@dataclass(frozen=True)
class Group:
    """Weights that FSDP2 gathers and reduces together, counted on a first tensor-parallel rank."""

    count: int  # with the rows that fill up the last shard
    largest: int


@dataclass(frozen=True)
class Holding:
    """One stage's weights."""

    layers: range
    is_last: bool
    stacks: list[tuple[range, Group]]  # its runs of like layers, with the weights of each layer
    rest: Group  # embeddings, final norms and the output layer

    @property
    def count(self) -> int:
        return self.rest.count + sum(len(layers) * group.count for layers, group in self.stacks)


@lru_cache(maxsize=256)
def stage_layers(architecture: Architecture, stages: int) -> list[range]:
    return split_for_training(architecture, stages)


def local_shape(weight: Weight, tensor: int) -> list[int]:
    """On the first tensor-parallel rank, whose part is never the smaller."""
    return [len(indices) for indices in weight.box(tensor, 0)]


@lru_cache(maxsize=16)
def _tables(architecture: Architecture) -> tuple[dict[int, list[Weight]], dict[str, Weight]]:
    """The weights of each stack's first layer, and those outside the layers."""
    weights = architecture.weights.items()
    layers = {
        stack.start: [w for name, w in weights if name.startswith(f"blocks.{stack.start}.")]
        for stack in architecture.stacks
    }
    return layers, {name: w for name, w in weights if not name.startswith("blocks.")}


def stack_weights(architecture: Architecture, layers: range) -> list[tuple[range, list[Weight]]]:
    """A stage's runs of like layers, each with the weights of one layer."""
    tables = _tables(architecture)[0]
    parts = {stack.start: _common(stack, layers) for stack in architecture.stacks}
    return [(part, tables[start]) for start, part in parts.items() if part]


def other_weights(architecture: Architecture, layers: range, is_last: bool) -> list[Weight]:
    with_head = range(layers.start, layers.stop + is_last)
    return [
        weight
        for name, weight in _tables(architecture)[1].items()
        if _common(architecture.layers_of(name), with_head) or (weight.tied and is_last)
    ]


@lru_cache(maxsize=1024)
def holdings(architecture: Architecture, stages: int, tensor: int, shards: int) -> list[Holding]:
    def group(weights: Iterable[Weight]) -> Group:
        shapes = (local_shape(weight, tensor) for weight in weights)
        counts = [math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in shapes]
        return Group(sum(counts), max(counts, default=0))

    def holding(layers: range, is_last: bool) -> Holding:
        stacks = [(part, group(weights)) for part, weights in stack_weights(architecture, layers)]
        return Holding(layers, is_last, stacks, group(other_weights(architecture, layers, is_last)))

    split = stage_layers(architecture, stages)
    return [holding(layers, index == stages - 1) for index, layers in enumerate(split)]


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
