"""What a plan takes for granted of a router, which only training shows."""

from snakelm.config import RunConfig
from snakelm.models import Architecture
from snakelm.plan.memory import Memory, training_memory
from snakelm.plan.text import gib
from snakelm.plan.training import StepModel


def training_routing(run: RunConfig, model: StepModel, even: Memory) -> list[str]:
    """The assumption, and what its failing would cost a rank that has only some of the experts."""
    experts, ranks = next(iter(model.architecture.spec.experts.values()), None), run.parallel.expert
    if experts is None:
        return []
    way = "a grouped matmul" if model.is_grouped(run) else "a loop"
    words = f"Routing is even: all experts get as many tokens. They run in {way}."
    most = ranks * min(1.0, experts.count / ranks / experts.per_token)
    if most <= 1:
        return [words]

    def more(load: float) -> str:
        settings = model.precision, model.attention, model.machine.device.type
        uneven = training_memory(run, model.architecture, *settings, model.is_grouped(run), load)
        return gib(uneven.total_bytes - even.total_bytes)

    twice = f"twice its share needs {more(2)} more, and one with " if most > 2 else ""
    return [
        f"{words} In every layer, an expert-parallel rank with {twice}the most that it can get, "
        f"{most:.3g} times its share, needs {more(most)} more. The others wait for it."
    ]


def decoding_routing(architecture: Architecture, sequences: int) -> list[str]:
    experts = next(iter(architecture.spec.experts.values()), None)
    if experts is None:
        return []
    return [
        f"All experts are in memory. With even routing, a step of decoding {sequences} sequence(s) "
        f"reads {experts.expected_chosen(sequences):.3g} of a layer's {experts.count}."
    ]
