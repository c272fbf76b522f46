"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.kernels import grouped
from snakelm.kernels.permutation import Permutation
from snakelm.models.experts import Experts
from snakelm.models.layers import Stage
from snakelm.models.sharding import share_of
from snakelm.parallel.all_to_all import AllToAll
from snakelm.parallel.clock import StepClock


def experts_in(stage: Stage) -> list[Experts]:
    return [module for module in stage.modules() if isinstance(module, Experts)]


def apply_expert_parallel(stage: Stage, group: dist.ProcessGroup, clock: StepClock) -> None:
    for experts in experts_in(stage):
        everyone = range(experts.count)
        for number in set(everyone) - set(share_of(everyone, group.size(), group.rank())):
            delattr(experts, str(number))
        through = partial(_through_ranks, experts.forward, experts.grouped, group, clock)
        experts.forward = through  # type: ignore[method-assign]


def _through_ranks(
    own_experts: Callable[[Tensor, Tensor], Tensor],
    wants_sizes_on_device: bool,
    group: dist.ProcessGroup,
    clock: StepClock,
    rows: Tensor,
    sizes: Tensor,
) -> Tensor:
    """The host waits once, to learn how many rows arrive."""
    outgoing = sizes.view(group.size(), -1)  # [ranks, the experts of each]
    incoming = AllToAll.even(group, clock)(outgoing)
    with clock.span("communication"):
        known = grouped.on_host(torch.stack([outgoing, incoming]))
    exchange = AllToAll(group, clock, *known.sum(2).tolist())
    arrived, sizes = exchange(rows), (incoming if wants_sizes_on_device else known[1]).sum(0)
    if len(sizes) == 1:
        return exchange.reverse(own_experts(arrived, sizes))
    # They arrive by rank, and within that by expert.
    numbers = torch.arange(len(sizes), device=rows.device).repeat(group.size())
    chosen = numbers.repeat_interleave(incoming.flatten(), output_size=len(arrived))
    by_expert = Permutation.sorting(chosen[:, None])
    arrived = by_expert.dispatch(arrived)
    return exchange.reverse(by_expert.combine(own_experts(arrived, sizes)))
