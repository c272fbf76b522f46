"""Tensor parallelism, applied to a model from its sharding table.

Weights are plain local shards. Activations move between ranks as DTensors, which choose the
collective for each direction.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from snakelm.errors import UserError
from snakelm.kernels.cross_entropy import linear_cross_entropy
from snakelm.models import Architecture
from snakelm.models.layers import Dropout, Embedding, Linear, Stage
from snakelm.parallel.clock import StepClock


@dataclass(frozen=True)
class _Region:
    """The way into and out of the parts of a model where each rank works on its own shard."""

    mesh: DeviceMesh
    sequence: bool  # outside, each rank has a part of the sequence instead of a copy
    clock: StepClock

    @property
    def _outside(self) -> list[Placement]:
        return [Shard(1) if self.sequence else Replicate()]

    def enter(self, x: Tensor) -> Tensor:
        if not (self.sequence or x.requires_grad):
            return x
        with self.clock.span("communication"):
            own = DTensor.from_local(x, self.mesh, self._outside)
            whole = own.redistribute(None, [Replicate()]).to_local(grad_placements=[Partial()])
        self.clock.time_backward(own, whole, "communication")
        return whole

    def leave(self, partial: Tensor) -> Tensor:
        with self.clock.span("communication"):
            if not (self.sequence or partial.requires_grad):  # decoding cannot afford DTensor
                dist.all_reduce(partial, group=self.mesh.get_group())
                return partial
            own = DTensor.from_local(partial, self.mesh, [Partial()])
            summed = own.redistribute(None, self._outside).to_local()
        self.clock.time_backward(own, summed, "communication")
        return summed


class _ColumnLinear(Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, region: _Region) -> None:
        super().__init__(inputs, outputs, bias)
        self.region = region

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.region.enter(x))


class _RowLinear(_ColumnLinear):
    def forward(self, x: Tensor) -> Tensor:
        summed = self.region.leave(self.multiply(x, self.weight, None))
        return summed if self.bias is None else summed + self.bias


class _SplitEmbedding(Embedding):
    def __init__(self, whole: Embedding, rows: range, region: _Region) -> None:
        super().__init__(whole.size, len(rows), whole.weight.size(1))
        self.rows, self.region = rows, region
        self.most_rows = -(-len(whole.weight) // region.mesh.size())

    def forward(self, ids: Tensor) -> Tensor:
        elsewhere = (ids < self.rows.start) | (ids >= self.rows.stop)
        found = super().forward((ids - self.rows.start).masked_fill(elsewhere, 0))
        return self.region.leave(found.masked_fill(elsewhere[..., None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.multiply(self.region.enter(hidden), self.weight, None)
        own = F.pad(own, (0, self.most_rows - len(self.rows))).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.region.mesh.size())]
        dist.all_gather(parts, own, self.region.mesh.get_group())
        return torch.cat(parts, -1)[..., : self.size]

    def loss(self, hidden: Tensor, labels: Tensor, scale: float) -> Tensor:
        return linear_cross_entropy(
            self.region.enter(hidden).flatten(0, -2),
            self.weight,
            labels.flatten(),
            self.size,
            scale,
            first_row=self.rows.start,
            group=self.region.mesh.get_group(),
            exchange=self.region.clock.span("communication"),
        )


def apply_tensor_parallel(
    stage: Stage,
    architecture: Architecture,
    mesh: DeviceMesh,
    sequence: bool = False,
    clock: StepClock | None = None,
) -> None:
    """Replace each split layer of a stage on the meta device by this rank's share of it."""
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if ranks == 1:
        return
    region = _Region(mesh, sequence, clock or StepClock())
    for name, module in list(stage.named_modules()):
        # Ranks must share a mask where they hold copies, and must not where they hold parts.
        if isinstance(module, Dropout) and (module.per_head or sequence):
            module.place += f" on {rank}"
        weight = architecture.weights.get(f"{name}.weight")
        if weight is None or weight.axis is None:
            continue
        if not all(weight.box(ranks, ranks - 1)):
            raise UserError(f"{name} is too small for {ranks} tensor-parallel ranks. Use fewer.")
        rows, columns = weight.box(ranks, rank)
        with torch.device("meta"):
            if isinstance(module, Embedding):
                shard: nn.Module = _SplitEmbedding(module, rows, region)
            elif isinstance(module, Linear):
                kind = _ColumnLinear if weight.axis == 0 else _RowLinear
                shard = kind(len(columns), len(rows), module.bias is not None, region)
            else:  # a table by head, of which a rank needs only its own heads' rows
                shard = module
                shard.weight = nn.Parameter(torch.empty(len(rows), len(columns)))
        stage.set_submodule(name, shard)
