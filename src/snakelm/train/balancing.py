"""The load-balancing loss, over the whole batch. docs/reference/experts.md defines it.

Its gradient needs the experts' shares of a whole batch, and the first micro-batch's backward pass
comes before those are known. So it takes the step before's, which no layout changes either.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snakelm.checkpoint.manifest import TrainingState
from snakelm.kernels import IGNORED_LABEL
from snakelm.kernels.permutation import count_choices
from snakelm.models import Architecture
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.runners import MicroBatch

RECENT_STEPS = 20  # whose loads the journal gets


class MicroBatchBalance:
    """A `Balance`. It counts the tokens that have a label, and so no padding."""

    def __init__(self, slopes: dict[int, Tensor]) -> None:
        self._slopes = slopes  # by layer: what a token's loss gains from each expert's probability
        self.sums: dict[int, Tensor] = {}  # by layer: [choices and probabilities, experts]

    def begin(self, labels: Tensor | None, loss_scale: float) -> None:
        assert labels is not None
        self._counted, self._loss_scale = (labels.flatten() != IGNORED_LABEL).long(), loss_scale

    def apply(self, layer: int, probabilities: Tensor, chosen: Tensor) -> Tensor:
        counted = self._counted
        choices = count_choices(chosen, probabilities.size(1), counted)
        summed = (probabilities.detach() * counted[:, None]).sum(0)
        self.sums[layer] = torch.stack([choices.double(), summed.double()])
        return _AddGradient.apply(probabilities, counted, self._slopes[layer] * self._loss_scale)


class _AddGradient(torch.autograd.Function):
    """A pipeline's stages before the last have no loss to add a term to."""

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, counted: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(counted, slopes)
        return probabilities.view_as(probabilities)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        counted, slopes = ctx.saved_tensors
        return torch.addcmul(gradient, counted[:, None].float(), slopes), None, None


class LoadBalancer:
    """Every rank has the same loads: how many tokens of a step each expert of each layer got."""

    def __init__(
        self, architecture: Architecture, coefficient: float, mesh: Mesh, state: TrainingState
    ) -> None:
        self._mesh, self._state, self._coefficient = mesh, state, coefficient
        self.layers = list(architecture.spec.experts)
        self._experts = architecture.config.routed_experts
        self._per_token = architecture.spec.experts[self.layers[0]].per_token
        self._recent: deque[np.ndarray] = deque(maxlen=RECENT_STEPS)
        self._sums = torch.zeros(
            len(self.layers), 2, self._experts, dtype=torch.float64, device=mesh.device
        )
        self._slopes = self._slopes_from(state.expert_load)

    def _slopes_from(self, load: list[list[int]]) -> dict[int, Tensor]:
        """Zero without a load. Each tensor-parallel rank routes every token, and adds a part."""
        shares = _shares(np.array(load)) if load else np.zeros((len(self.layers), self._experts))
        factor = self._coefficient * self._experts / len(self.layers) / self._mesh.layout.tensor
        slopes = torch.from_numpy(factor * shares).float().to(self._mesh.device)
        return dict(zip(self.layers, slopes, strict=True))

    def join(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """These micro-batches, each with its part in the loss."""
        return [
            replace(batch, extras=batch.extras | {"balance": MicroBatchBalance(self._slopes)})
            for batch in batches
        ]

    def add_up(self, joined: Sequence[MicroBatch]) -> None:
        """After their passes, on every rank. The host does not wait."""
        self._sums.zero_()
        balances = [batch.extras["balance"] for batch in joined]
        for layer in balances[0].sums if self._mesh.tensor_rank == 0 else ():
            own = torch.stack([balance.sums[layer] for balance in balances]).sum(0)
            self._sums[self.layers.index(layer)] = own
        self._mesh.sum_(self._sums)

    def conclude(self, skipped: bool) -> dict[str, float]:
        """The step's figures. One that overflowed may have routed by NaNs, and has none."""
        if skipped:
            return {}
        load, probabilities = self._sums.cpu().numpy().transpose(1, 0, 2)
        self._recent.append(load.astype(np.int64))
        self._state.expert_load = self._recent[-1].tolist()
        self._slopes = self._slopes_from(self._state.expert_load)
        shares = self._experts * _shares(load)
        figures = {
            "balance_loss": float((shares * _shares(probabilities)).sum(1).mean()),
            "max_expert_load": float(shares.max()),  # as a multiple of the mean
        }
        if (ranks := self._mesh.layout.expert) > 1:  # each layer waits for its own busiest rank
            by_rank = shares.reshape(len(shares), ranks, -1).mean(2)
            figures["max_rank_load"] = float(by_rank.max(1).mean())
        return figures

    def recent_load(self) -> dict[str, Any] | None:
        """For the journal's `experts`."""
        if not self._recent:
            return None
        return {
            "steps": len(self._recent),
            "per_token": self._per_token,
            "layers": self.layers,
            "load": np.sum(self._recent, 0).tolist(),
        }


def _shares(sums: np.ndarray) -> np.ndarray:
    return sums / sums.sum(1, keepdims=True).clip(min=1e-30)
