"""An all-to-all with a gradient, which the step's clock counts as communication."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.parallel.clock import StepClock


@dataclass(frozen=True)
class AllToAll:
    group: dist.ProcessGroup
    clock: StepClock
    sent: list[int]  # rows, for each rank
    received: list[int]

    @classmethod
    def even(cls, group: dist.ProcessGroup, clock: StepClock) -> "AllToAll":
        """Of a tensor whose first axis has an entry for each rank."""
        return cls(group, clock, [1] * group.size(), [1] * group.size())

    @property
    def reverse(self) -> "AllToAll":
        return AllToAll(self.group, self.clock, self.received, self.sent)

    def __call__(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: AllToAll) -> Tensor:
        ctx.plan, x = plan, x.contiguous()
        out = x.new_empty(sum(plan.received), *x.shape[1:])
        with plan.clock.span("communication"):
            dist.all_to_all_single(out, x, plan.received, plan.sent, plan.group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.plan.reverse(gradient), None
