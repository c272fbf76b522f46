"""The load on a mixture's experts, and the work that it gives the ranks that hold them.

docs/reference/measuring.md defines each figure.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean, median, quantiles

from snakelm.core.events import Event
from snakelm.report.history import FEWEST_STEPS_FOR_SPREAD, History
from snakelm.report.schema import ExpertMetrics

IDLE_LOAD = 0.1  # of the even share
COLLAPSED = 0.75  # of imbalance
LOAD_STEPS = 20  # fewer are topped up from the attempt before
# A new router is often lopsided for a while, and few tokens are uneven by chance.
FEWEST_STEPS_TO_JUDGE = 50
FEWEST_TOKENS_TO_JUDGE = 50  # in the even share
# How many times longer than others an expert's FLOPs may take: its matmuls are small, and its
# tokens must be sorted. A node or the network is blamed only for what this leaves unexplained.
EXPERT_SLOWNESS = 2


def relative(load: Sequence[int]) -> list[float]:
    """As multiples of the even share. A step of nothing but padding has no load, and is even."""
    total = sum(load)
    return [len(load) * tokens / total if total else 1.0 for tokens in load]


def imbalance(load: Sequence[int], per_token: int) -> float:
    """The load above the even share, over what that is if all tokens choose the same experts."""
    spare = len(load) - per_token
    return sum(max(0, each - 1) for each in relative(load)) / spare if spare else 0.0


def measure_experts(history: History, warmup_steps: int) -> ExpertMetrics | None:
    """None before the first save, and without experts."""
    events: list[Event] = []
    for event in reversed(history.expert_loads.values()):
        if sum(each["steps"] for each in events) < LOAD_STEPS:
            events.append(event)
    if not events:
        return None
    last, load = events[0], _summed(events)
    layers, count = last["layers"], len(load[0])
    imbalances = [imbalance(each, last["per_token"]) for each in load]
    loads = [each for layer in load for each in relative(layer)]
    collapsed = None
    is_settled = last["after_step"] >= max(FEWEST_STEPS_TO_JUDGE, warmup_steps)
    if is_settled and sum(load[0]) >= FEWEST_TOKENS_TO_JUDGE * count:
        collapsed = [n for n, each in zip(layers, imbalances, strict=True) if each >= COLLAPSED]
    of_ranks = [step.max_rank_load for step in history.timed_steps() if step.max_rank_load]
    waits, step_seconds = _waits(history), fmean(step.seconds for step in history.timed_steps())
    return ExpertMetrics(
        count=count,
        per_token=last["per_token"],
        after_step=last["after_step"],
        steps=sum(each["steps"] for each in events),
        layers=layers,
        load=load,
        imbalance=imbalances,
        max_imbalance=max(imbalances),
        max_load=max(loads),
        idle_experts=sum(each < IDLE_LOAD for each in loads),
        collapsed_layers=collapsed,
        max_rank_load=fmean(of_ranks) if of_ranks else None,
        estimated_wait_share=fmean(waits) / step_seconds if waits else None,
    )


def _summed(events: Iterable[Event]) -> list[list[int]]:
    layers = zip(*(event["load"] for event in events), strict=True)
    return [[sum(tokens) for tokens in zip(*layer, strict=True)] for layer in layers]


def _waits(history: History) -> list[float]:
    """The mean rank's seconds of waiting for the busiest experts, in each timed step."""
    ranks = history.ranks.get(history.setup) if history.setup else None
    if not (ranks and "expert_flops" in ranks.basis):
        return []
    layers = sum(map(len, ranks.basis["stage_expert_layers"]))
    share = layers * ranks.basis["expert_flops"] / sum(ranks.basis["stage_flops"])
    return [
        min(step.parts["compute"] * share * (step.max_rank_load - 1), step.parts["communication"])
        for step in history.timed_steps()
        if step.parts and step.max_rank_load
    ]


def wait_spread(history: History) -> float:
    """What changes in that wait would make of `step_spread` by themselves."""
    if len(waits := _waits(history)) < FEWEST_STEPS_FOR_SPREAD:
        return 0.0
    deciles = quantiles(waits, n=10, method="inclusive")
    return (deciles[-1] - deciles[0]) / median(step.seconds for step in history.timed_steps())


def rank_work(history: History) -> list[float] | None:
    """Under expert parallelism, in proportion to the time that each rank may need."""
    setup = history.setup
    ranks = history.ranks.get(setup) if setup else None
    if not (setup and ranks and ranks.expert_loads and setup.parallel.expert > 1):
        return None
    layout, basis = setup.parallel, ranks.basis
    loads = map(relative, _summed(ranks.expert_loads))
    by_layer = dict(zip(ranks.expert_loads[0]["layers"], loads, strict=True))

    def work_of(rank: int) -> float:
        place = layout.coordinates(rank)
        flops: float = basis["stage_flops"][place["pipeline"]]
        for layer in basis["stage_expert_layers"][place["pipeline"]]:
            held = len(by_layer[layer]) // layout.expert
            load = fmean(by_layer[layer][place["expert"] * held :][:held])
            flops += basis["expert_flops"] * (EXPERT_SLOWNESS * load - 1)
        return flops

    return [work_of(rank) for rank in range(layout.ranks)]
