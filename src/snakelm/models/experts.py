"""The modules of a mixture of experts."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snakelm.kernels.elementwise import swiglu
from snakelm.kernels.grouped import GroupedMatmul, Loop, grouped_linear
from snakelm.kernels.matmul import Recompute, linear
from snakelm.kernels.permutation import Permutation, count_choices
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.layers import SwiGLU


class Balance(Protocol):
    """One micro-batch's part in the load-balancing loss."""

    def begin(self, labels: Tensor | None, loss_scale: float) -> None:
        """Before a stage's layers."""

    def apply(self, layer: int, probabilities: Tensor, chosen: Tensor) -> Tensor:
        """Returns the probabilities. Activation checkpointing calls it a second time."""


class Router(nn.Module):
    """It works in fp32: 16 bits would make ties of experts that are merely close."""

    def __init__(self, spec: ExpertsSpec, layer: int) -> None:
        super().__init__()
        self.spec, self.layer = spec, layer
        self.weight = nn.Parameter(torch.empty(spec.router.shape))

    def choose(self, probabilities: Tensor) -> Tensor:
        return probabilities.topk(self.spec.per_token).indices

    def forward(
        self, x: Tensor, recompute: Recompute | None, balance: Balance | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares of its output: both [tokens, k]."""
        again = _in_fp32(recompute or Recompute(Tensor.detach, (x,))) if x.requires_grad else None
        probabilities = linear(x.float(), self.weight.float(), None, again).softmax(-1)
        chosen = self.choose(probabilities.detach())
        if balance is not None:
            probabilities = balance.apply(self.layer, probabilities, chosen)
        shares = probabilities.gather(1, chosen)
        if self.spec.normalizes and self.spec.per_token == 1:  # p / p has noise for a gradient
            return chosen, 1 + 0 * shares
        return chosen, shares / shares.sum(1, keepdim=True) if self.spec.normalizes else shares


def _in_fp32(recompute: Recompute) -> Recompute:
    function = recompute.function  # a closure over `recompute` would keep its inputs alive
    return Recompute(lambda *inputs: function(*inputs).float(), recompute.inputs)


class Experts(nn.Module):
    """Its children are the experts, named by their numbers."""

    def __init__(self, spec: ExpertsSpec, layer: int) -> None:
        super().__init__()
        self.count = spec.count
        self.grouped = False  # whether the device's grouped matmul is used
        for number in range(spec.count):
            self.add_module(str(number), SwiGLU(spec.expert, layer))

    def forward(self, rows: Tensor, sizes: Tensor) -> Tensor:
        """`rows` are sorted by expert, and `sizes` says how many each has."""
        groups = GroupedMatmul(sizes) if self.grouped and len(rows) else Loop(sizes)
        experts: list[Any] = list(self.children())
        both = grouped_linear(rows, groups, [each.up.weight for each in experts])
        downs = [each.down.weight for each in experts]
        return grouped_linear(swiglu(both), groups, downs, Recompute(swiglu, (both,)))


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ExpertsSpec, layer: int) -> None:
        super().__init__()
        self.spec = spec
        self.router = Router(spec, layer)
        self.experts = Experts(spec, layer)
        self.shared = SwiGLU(spec.shared, layer) if spec.shared else None

    def forward(self, x: Tensor, recompute: Recompute | None, balance: Balance | None) -> Tensor:
        tokens = x.flatten(0, 1)
        chosen, shares = self.router(tokens, recompute, balance)
        permutation, sizes = Permutation.sorting(chosen), count_choices(chosen, self.spec.count)
        rows = self.experts(permutation.dispatch(tokens), sizes)
        routed = permutation.combine(rows, shares).view_as(x)
        return routed if self.shared is None else routed + self.shared(x, None, recompute)
