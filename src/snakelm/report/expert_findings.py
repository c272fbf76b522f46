"""Findings about a mixture of experts: a router that has collapsed, and ranks that wait."""

from snakelm.config import TrainConfig
from snakelm.report.evidence import Evidence, milliseconds
from snakelm.report.experts import IDLE_LOAD, relative
from snakelm.report.schema import ExpertMetrics, Finding
from snakelm.report.wording import figure, numbered, percent

WAIT_SHARE = 0.1
_MOST_LAYERS_DESCRIBED = 3


def check_routers(evidence: Evidence) -> Finding | None:
    experts = evidence.experts
    if not (experts and (layers := experts.collapsed_layers)):
        return None
    by_layer = dict(zip(experts.layers, experts.imbalance, strict=True))
    worst = sorted(layers, key=lambda layer: -by_layer[layer])[:_MOST_LAYERS_DESCRIBED]
    facts = " ".join(_describe(experts, layer) for layer in sorted(worst))
    narrow = " A trained router is also uneven on narrow data." if evidence.run.weights else ""
    return Finding(
        kind="collapsed_router",
        title=f"The router has collapsed in {numbered('layer', layers)}",
        evidence=f"{facts} That is over {experts.steps} steps, up to step {experts.after_step:,}. "
        f"An expert without tokens takes memory and learns nothing.{narrow}",
        remedy=f"{_balance_more(evidence)}, and train on. If the load stays uneven, start again "
        "with a lower train.lr, more train.warmup_steps or a larger train.global_batch_size.",
    )


def _describe(experts: ExpertMetrics, layer: int) -> str:
    loads = relative(experts.load[experts.layers.index(layer)])
    by_load = sorted(range(experts.count), key=lambda number: -loads[number])
    busy = [number for number in by_load if loads[number] > 1]
    share, even = sum(loads[number] for number in busy) / experts.count, len(busy) / experts.count
    words = (
        f"In layer {layer}, {percent(share)} of the load is on {numbered('expert', busy)}, where "
        f"{percent(even)} would be even"
    )
    if idle := [number for number, load in enumerate(loads) if load < IDLE_LOAD]:
        little = "next to none" if any(loads[number] for number in idle) else "none"
        words += f", and {little} on {numbered('expert', idle)}"
    return f"{words}."


def _balance_more(evidence: Evidence) -> str:
    used, default = evidence.run.train.balance_loss, TrainConfig().balance_loss
    return f"Raise train.balance_loss from {used:g} to {max(default, 3 * used):g}"


def check_waiting(evidence: Evidence) -> Finding | None:
    """The busiest rank may differ from layer to layer, and then no rank lags in a whole step."""
    experts, overloaded = evidence.experts, evidence.overloaded_ranks()
    if not (experts and experts.max_rank_load):
        return None
    share = experts.estimated_wait_share or 0
    if share < WAIT_SHARE and not overloaded:
        return None
    ranks = evidence.setup.parallel.expert
    facts = (
        f"In a layer, the busiest of {ranks} expert-parallel ranks gets "
        f"{figure(experts.max_rank_load)} times the even share of tokens. Going by FLOPs, the "
        f"others wait for {evidence.spent(share)}, which counts as communication."
    )
    for each in overloaded[:1]:
        facts += (
            f" So rank {each.rank} works {milliseconds(each.seconds)}, where others need "
            f"{milliseconds(each.usual_seconds)}, without its node being slow."
        )
    return Finding(
        kind="uneven_experts",
        title="Ranks wait for the busiest experts",
        evidence=facts,
        remedy=f"{_balance_more(evidence)}. Or lower parallel.expert from {ranks}, if memory "
        "allows: the more experts a rank holds, the more their loads even out.",
    )
