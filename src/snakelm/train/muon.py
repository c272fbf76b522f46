"""Muon for the matrices inside the layers, and AdamW for the other weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snakelm.config import Precision, TrainConfig
from snakelm.hardware.device import DTYPES
from snakelm.hardware.precision import muon_precision
from snakelm.kernels.newton_schulz import orthogonalize
from snakelm.models import Weight
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import Shard
from snakelm.parallel.whole_matrices import WholeMatrices
from snakelm.train.optimizer import MOMENTS, ShardedAdamW

# Moonlight's estimate of the root mean square of AdamW's update. With it, one rate serves both.
UPDATE_RMS = 0.2


class ShardedMuon(ShardedAdamW):
    """Nesterov's momentum is sharded as the weights are. Only its orthogonalisation is not."""

    def __init__(
        self, shards: Sequence[Shard], config: TrainConfig, mesh: Mesh, precision: Precision
    ) -> None:
        super().__init__(shards, config)
        self._matrices = [shard for shard in shards if shard.weight.hidden]
        dtype = DTYPES[muon_precision(precision)]
        self._whole = []
        for of_experts in (False, True):  # other ranks hold those
            alike = [shard for shard in self._matrices if shard.weight.of_expert == of_experts]
            self._whole.append(WholeMatrices(alike, mesh, dtype, self._orthogonalize_, of_experts))

    def moments_of(self, weight: Weight) -> tuple[str, ...]:
        return ("momentum",) if weight.hidden else MOMENTS

    def update(
        self,
        lr: float,
        gradient_divisor: Tensor | float,
        updates_before: int,
        skip: Tensor | None = None,
    ) -> None:
        """A skipped step does all the same work, with factors that change nothing."""
        super().update(lr, gradient_divisor, updates_before, skip)
        skip = torch.zeros((), dtype=torch.bool, device=self.device) if skip is None else skip
        counts, beta = (~skip).float(), self.config.muon_momentum
        new_share, step = counts * (1 - beta), counts * -lr
        kept = 1 + step * self.config.weight_decay
        for shard in self._matrices:
            if all(shard.box):
                gradient = shard.gradient.div_(gradient_divisor).masked_fill_(skip, 0)
                self._momentum(shard).lerp_(gradient, new_share)

        def take(shard: Shard) -> Tensor:
            return shard.gradient.lerp(self._momentum(shard), beta)

        def give(shard: Shard, direction: Tensor) -> None:
            shard.values.mul_(kept).addcmul_(direction, step)

        for matrices in self._whole:
            matrices.apply(take, give)

    def _momentum(self, shard: Shard) -> Tensor:
        return self.moments[f"{shard.name}/momentum"]

    def _orthogonalize_(self, matrices: Tensor, weight: Weight) -> None:
        """Each projection of a fused weight by itself, as in a model that keeps them apart."""
        groups, segments = 1, weight.shape[:1]
        if weight.fused:
            groups, segments = weight.fused.groups, weight.fused.segments
        for part in matrices.unflatten(1, (groups, -1)).split(segments, 2):
            result = orthogonalize(part.flatten(1, 2), self.config.muon_epsilon)
            part.copy_(result.mul_(UPDATE_RMS * math.sqrt(max(result.shape[1:]))).view_as(part))
            del result
