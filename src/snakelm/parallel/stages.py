"""Which layers each pipeline stage gets. Imports no torch."""

from itertools import accumulate, pairwise

from snakelm.config import ParallelConfig
from snakelm.models import Architecture


def rank_flops(architecture: Architecture, layout: ParallelConfig) -> list[int]:
    """Forward FLOPs of a sample, at each place in the pipeline."""
    costs = _layer_costs(architecture)
    stages = [sum(costs[i] for i in layers) for layers in split_layers(architecture, layout.stages)]
    return [sum(stages[rank :: layout.pipeline]) for rank in range(layout.pipeline)]


def _layer_costs(architecture: Architecture) -> list[int]:
    costs = architecture.layer_flops()
    costs[-1] += architecture.head_flops()
    return costs


def split_layers(architecture: Architecture, stages: int) -> list[range]:
    """Consecutive runs of at least one layer, with the costliest stage as cheap as it can be.

    The last stage also pays for the output layer. Spare layers go to late stages, since early
    ones hold the activations of more micro-batches.
    """
    costs = _layer_costs(architecture)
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
