"""Tensor parallelism, applied to a model from its sharding table.

Weights are plain local shards. Parts of the sequence move between ranks as DTensors, which choose
the collective for each direction. Copies are summed directly, which costs the host far less.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from snakelm.core.errors import UserError
from snakelm.kernels.cross_entropy import linear_cross_entropy
from snakelm.kernels.matmul import Recompute, linear, matmul, save_operands, saved_operands
from snakelm.kernels.private import uncompiled
from snakelm.models import Architecture
from snakelm.models.decoder import SelfAttention
from snakelm.models.experts import MixtureOfExperts
from snakelm.models.layers import Dropout, Embedding, Linear, Stage
from snakelm.models.sharding import share_of
from snakelm.parallel.clock import StepClock


@dataclass(frozen=True)
class _Region:
    """The way into and out of the parts of a model where each rank works on its own shard."""

    mesh: DeviceMesh
    sequence: bool  # outside, each rank has a part of the sequence instead of a copy
    clock: StepClock

    def enter(self, x: Tensor) -> Tensor:
        return _Enter.apply(x, self) if self.sequence or x.requires_grad else x

    def leave(self, partial: Tensor) -> Tensor:
        """It may overwrite `partial`."""
        if self.sequence or partial.requires_grad:
            return _Leave.apply(partial, self)
        with self.clock.span("communication"):  # in one call, which a CUDA graph can repeat
            dist.all_reduce(partial, group=self.mesh.get_group())
        return partial

    def gather(self, x: Tensor) -> Tensor:
        if not self.sequence:
            return x
        with self.clock.span("communication"):
            return DTensor.from_local(x, self.mesh, [Shard(1)]).full_tensor()

    def gather_columns(self, own: Tensor) -> Tensor:
        own = own.contiguous()
        parts = [torch.empty_like(own) for _ in range(self.mesh.size())]
        dist.all_gather(parts, own, self.mesh.get_group())
        return torch.cat(parts, -1)

    def begin_sum(self, partial: Tensor) -> Callable[[], Tensor]:
        """Returns what waits for this rank's part of the sum. It may overwrite `partial`."""
        with self.clock.span("communication"):
            if self.sequence:
                parts = DTensor.from_local(partial, self.mesh, [Partial()])
                pending = parts.redistribute(None, [Shard(1)], async_op=True).to_local()
            else:
                pending = dist.all_reduce(partial, group=self.mesh.get_group(), async_op=True)

        def wait_for_ranks() -> Tensor:  # the watchdog knows this name
            with self.clock.span("communication"):
                summed = pending.wait() if hasattr(pending, "wait") else pending
            return summed if self.sequence else partial

        return wait_for_ranks


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, region: _Region) -> Tensor:
        ctx.region = region
        return region.gather(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own = gradient.clone(memory_format=torch.contiguous_format)
        return ctx.region.begin_sum(own)(), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, region: _Region) -> Tensor:
        ctx.region = region
        return region.begin_sum(partial if region.sequence else partial.clone())()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.region.gather(gradient), None


class _EnterAndMultiply(torch.autograd.Function):
    """The input's gradient is summed over the ranks while the weight's is computed."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        region: _Region,
        recompute: Recompute | None,
    ) -> Tensor:
        ctx.region, whole = region, region.gather(x)
        # Making a part of the sequence again would take another gather.
        save_operands(ctx, whole, weight, None if region.sequence else recompute)
        return linear(whole, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        whole, weight = saved_operands(ctx)
        rows = gradient.flatten(0, -2)
        finish = ctx.region.begin_sum(matmul(rows, weight).view(*gradient.shape[:-1], -1))
        grad_weight = matmul(rows.T, whole)
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return finish(), grad_weight, grad_bias, None, None


class _GatherColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, region: _Region) -> Tensor:
        ctx.region = region
        with region.clock.span("communication"):
            return region.gather_columns(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        with ctx.region.clock.span("communication"):
            parts = DTensor.from_local(gradient.contiguous(), ctx.region.mesh, [Partial()])
            return parts.redistribute(None, [Shard(gradient.ndim - 1)]).to_local(), None


class _ColumnLinear(Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool, region: _Region) -> None:
        super().__init__(inputs, outputs, bias)
        self.region = region

    @uncompiled
    def forward(self, x: Tensor, recompute: Recompute | None = None) -> Tensor:
        if x.requires_grad:
            return _EnterAndMultiply.apply(x, self.weight, self.bias, self.region, recompute)
        return super().forward(self.region.gather(x))


class _RowLinear(_ColumnLinear):
    @uncompiled
    def forward(self, x: Tensor, recompute: Recompute | None = None) -> Tensor:
        summed = self.region.leave(self.matmul(x, None, recompute))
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
        own = F.pad(own, (0, self.most_rows - own.size(-1)))
        return self.region.gather_columns(own)[..., : self.size]

    def loss(self, hidden: Tensor, labels: Tensor, scale: float) -> Tensor:
        return linear_cross_entropy(
            self.region.enter(hidden).flatten(0, -2),
            self.weight,
            labels.flatten(),
            self.size,
            scale,
            z_loss=self.z_loss,
            first_row=self.rows.start,
            group=self.region.mesh.get_group(),
            exchange=self.region.clock.span("communication"),
            compiled=self.compiles_loss,
        )


def _share_kv_heads(attention: SelfAttention, region: _Region) -> None:
    """For ranks that do not divide the KV heads.

    The QKV weight is still cut evenly, so no rank holds a copy to keep in step. Its outputs are
    gathered, and each rank takes its own query heads, with the KV heads that they read.
    """
    spec, ranks, size = attention.spec, region.mesh.size(), attention.head_size
    whole, local = spec.group_size, spec.local_group_size(ranks)
    own = share_of(range(spec.config.heads), ranks, region.mesh.get_local_rank())
    runs = []
    for group, first in (divmod(head, whole) for head in own[::local]):
        start = group * (whole + 2)
        runs += [(start + first, local), (start + whole, 2)]

    @uncompiled
    def take_own_heads(_: nn.Module, __: Any, columns: Tensor) -> Tensor:
        heads = _GatherColumns.apply(columns, region)
        return torch.cat([heads.narrow(-1, at * size, count * size) for at, count in runs], -1)

    attention.qkv.register_forward_hook(take_own_heads)
    attention.group_size = local


def _as_one_region(mixture: MixtureOfExperts, region: _Region) -> None:
    """Every rank routes all the tokens, through its own columns of each expert."""

    @uncompiled
    def enter(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x, recompute, balance = arguments
        return region.enter(x), None if region.sequence else recompute, balance

    @uncompiled
    def leave(_: nn.Module, __: Any, partial: Tensor) -> Tensor:
        return region.leave(partial)

    mixture.register_forward_pre_hook(enter)
    mixture.register_forward_hook(leave)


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
    within_regions: set[nn.Module] = set()
    for name, module in list(stage.named_modules()):
        if isinstance(module, MixtureOfExperts):
            _as_one_region(module, region)
            within_regions.update(module.modules())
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
            elif module in within_regions:
                shard = Linear(len(columns), len(rows), bias=False)
            elif isinstance(module, Linear):
                kind = _ColumnLinear if weight.axis == 0 else _RowLinear
                shard = kind(len(columns), len(rows), module.bias is not None, region)
            else:  # a table by head, of which a rank needs only its own heads' rows
                shard = module
                shard.weight = nn.Parameter(torch.empty(len(rows), len(columns)))
        stage.set_submodule(name, shard)
    for module in stage.modules():
        if isinstance(module, SelfAttention) and module.spec.gathers_heads(ranks):
            _share_kv_heads(module, region)
