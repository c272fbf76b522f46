"""Which layers each pipeline stage gets. Imports no torch."""

from itertools import accumulate, pairwise

from snakelm.config import ParallelConfig
from snakelm.models import Architecture


def rank_flops(architecture: Architecture, layout: ParallelConfig) -> list[int]:
    """Forward FLOPs of a sample in training, at each place in the pipeline."""
    stages = _stage_flops(architecture, split_for_training(architecture, layout.stages))
    return [sum(stages[rank :: layout.pipeline]) for rank in range(layout.pipeline)]


def rank_layers(architecture: Architecture, layout: ParallelConfig) -> list[list[int]]:
    """In training, at each place in the pipeline."""
    split, places = split_for_training(architecture, layout.stages), layout.pipeline
    return [[layer for run in split[rank::places] for layer in run] for rank in range(places)]


def split_layers(architecture: Architecture, stages: int) -> list[range]:
    """Consecutive runs of at least one layer, with the costliest stage as cheap as it can be.

    The last stage also pays for the output layer. Spare layers go to late stages, since early
    ones hold the activations of more micro-batches.
    """
    costs = architecture.layer_flops()
    costs[-1] += architecture.head_flops()
    return _balance(costs, stages)


def split_for_training(architecture: Architecture, stages: int) -> list[range]:
    """As `split_layers`, but the last stage has the output layer alone where that is faster."""
    shared, costs = split_layers(architecture, stages), architecture.layer_flops()
    if stages == 1 or len(shared[-1]) > 1:
        return shared
    alone = [*_balance(costs, stages - 1), range(len(costs), len(costs))]
    return min(shared, alone, key=lambda split: max(_stage_flops(architecture, split)))


def _stage_flops(architecture: Architecture, split: list[range]) -> list[int]:
    costs = architecture.layer_flops()
    stages = [sum(costs[i] for i in layers) for layers in split]
    stages[-1] += architecture.head_flops()
    return stages


def _balance(costs: list[int], stages: int) -> list[range]:
    totals = [0, *accumulate(costs)]

    # best[n]: the stage costs, costliest first, and the cuts, for n layers on the stages so far.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [0])}
    for _ in range(stages):
        best = {
            stop: min(
                (sorted([*spent, totals[stop] - totals[start]], reverse=True), [*cuts, stop])
                for start, (spent, cuts) in best.items()
                if start < stop
            )
            for stop in range(min(best) + 1, len(costs) + 1)
        }
    return [range(start, stop) for start, stop in pairwise(best[len(costs)][1])]
