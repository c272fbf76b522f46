"""Which weights each pipeline stage holds, and how much of them falls to one rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from snakelm.config import ParallelConfig, RunConfig
from snakelm.models import Architecture, Weight
from snakelm.models.spec import LayerSpec, StackSpec
from snakelm.parallel.dealing import Batch, deal
from snakelm.parallel.stages import split_for_training


@dataclass(frozen=True)
class Group:
    """Weights that FSDP2 gathers and reduces together, counted on a first tensor-parallel rank."""

    count: int  # with the rows that fill up the last shard
    largest: int
    hidden: int  # those of `count` that are in the matrices that Muon takes
    tensors: int
    shards: int  # of its master weights
    of_experts: bool  # of an expert-parallel rank's own, which fewer ranks hold


class HeldStack(NamedTuple):
    """A stage's part of a stack, with the weights of one layer."""

    spec: StackSpec
    group: Group
    experts: Group | None  # under expert parallelism, a group inside the layer's


@dataclass(frozen=True, eq=False)
class Holding:
    """One stage's weights."""

    layers: range
    is_last: bool
    stacks: list[HeldStack]
    rest: Group  # embeddings, final norms and the output layer

    @cached_property
    def layer_groups(self) -> list[tuple[Group, int]]:
        """Each, and how many layers have one like it."""
        return [(g, len(s.spec.layers)) for s in self.stacks for g in (s.group, s.experts) if g]

    @property
    def groups(self) -> list[tuple[Group, int]]:
        return [(self.rest, 1), *self.layer_groups]

    @property
    def updated(self) -> int:
        """How many master weights one rank has."""
        return sum(times * group.count // group.shards for group, times in self.groups)

    def by_adam(self, run: RunConfig) -> int:
        """Those of them that AdamW updates. It keeps two moments for each, and Muon one."""
        hidden = sum(times * group.hidden // group.shards for group, times in self.groups)
        return self.updated - (hidden if run.train.optimizer == "muon" else 0)


class _Cuts(NamedTuple):
    """All that a layout decides of the holdings."""

    stages: int
    tensor: int
    expert: int
    shards: int
    expert_shards: int


@lru_cache(maxsize=256)
def stage_layers(architecture: Architecture, stages: int) -> list[range]:
    return split_for_training(architecture, stages)


def holdings(architecture: Architecture, layout: ParallelConfig) -> list[Holding]:
    shards = (layout.shards("optimizer_state", of_expert) for of_expert in (False, True))
    return _holdings(architecture, _Cuts(layout.stages, layout.tensor, layout.expert, *shards))


@lru_cache(maxsize=1024)
def _holdings(architecture: Architecture, cuts: _Cuts) -> list[Holding]:
    def holding(layers: range, is_last: bool) -> Holding:
        spec = architecture.spec
        stacks = [HeldStack(own, *_groups_of(own.layer, cuts)) for own in spec.stacks_in(layers)]
        rest = _group(list(spec.weights_outside_layers(layers, is_last).values()), cuts)
        return Holding(layers, is_last, stacks, rest)

    split = stage_layers(architecture, cuts.stages)
    return [holding(layers, index == cuts.stages - 1) for index, layers in enumerate(split)]


@lru_cache(maxsize=1024)
def _groups_of(layer: LayerSpec, cuts: _Cuts) -> tuple[Group, Group | None]:
    common, experts = (_held(layer, cuts.expert, of_expert) for of_expert in (False, True))
    if cuts.expert == 1 or not experts:
        return _group(common + experts, cuts), None
    return _group(common, cuts), _group(experts, cuts, of_experts=True)


@lru_cache(maxsize=256)
def _held(layer: LayerSpec, expert: int, of_expert: bool) -> list[Weight]:
    """Those of a layer's experts that one of `expert` ranks has, or all its other weights."""
    weights = [weight for weight in layer.weights().values() if weight.of_expert == of_expert]
    return weights[: len(weights) // expert] if of_expert else weights


def _group(weights: list[Weight], cuts: _Cuts, of_experts: bool = False) -> Group:
    shards = cuts.expert_shards if of_experts else cuts.shards
    shapes = (weight.local_shape(cuts.tensor) for weight in weights)
    counts = [math.ceil(rows / shards) * shards * math.prod(rest) for rows, *rest in shapes]
    hidden = sum(count for count, weight in zip(counts, weights, strict=True) if weight.hidden)
    return Group(sum(counts), max(counts, default=0), hidden, len(counts), shards, of_experts)


def muon_rounds(run: RunConfig, held: list[Holding]) -> Iterator[tuple[list[Batch], bool]]:
    """For the ranks that hold these stages. Each comes with whether its matrices are experts'."""
    layout = run.parallel
    layers = tuple((s.spec.layer, len(s.spec.layers)) for each in held for s in each.stacks)
    for of_experts in (False, True) if run.train.optimizer == "muon" else ():
        ranks = layout.tensor * layout.shards("tokens", of_experts)
        yield from ((each, of_experts) for each in _dealt(layers, layout.expert, of_experts, ranks))


@lru_cache(maxsize=1024)
def _dealt(
    layers: tuple[tuple[LayerSpec, int], ...], expert: int, of_experts: bool, ranks: int
) -> list[list[Batch]]:
    weights = []
    for layer, times in layers:
        weights += [weight for weight in _held(layer, expert, of_experts) if weight.hidden] * times
    return deal(weights, ranks)
