"""Spans of the step clock inside FSDP2 and the pipeline stages, which have no public hooks.

A PyTorch that lacks one of these names, or no longer calls it, costs only the split of a step's
time. The clock notices both.
"""

from typing import Any

from torch import nn
from torch.distributed.fsdp import fully_shard

from snakelm.parallel.clock import StepClock


def time_stage(stage: object, clock: StepClock) -> None:
    for work in ("forward_one_chunk", "backward_one_chunk"):
        clock.time_method(stage, work, "compute")


def time_fsdp(module: nn.Module, clock: StepClock, gathers: bool) -> None:
    """At the places where the compute stream waits for its collectives."""
    try:
        state = fully_shard.state(module)  # type: ignore[attr-defined]
        # PyTorch 2.10 has one group of parameters for a module, and later ones a list.
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group is not None:
                _time_group(group, clock, gathers)
    except (AttributeError, TypeError):
        clock.lose_track()


def _time_group(group: Any, clock: StepClock, gathers: bool) -> None:
    for gather in ("unshard", "wait_for_unshard") if gathers else ():
        clock.time_method(group, gather, "communication", lambda: not group.is_unsharded)
    clock.time_method(group, "post_backward", "communication", lambda: group.reduce_grads)
    clock.time_method(group, "finalize_backward", "communication")
