"""One rank's part of a model in training: built on the meta device, sharded, then filled.

FSDP2, DTensor and the pipeline take as long to import as PyTorch, so one rank in fp32 goes without.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from snakelm.config import ParallelConfig, RunConfig
from snakelm.kernels import IGNORED_LABEL
from snakelm.kernels.attention import AttentionKind
from snakelm.models import Architecture, Box, Weight
from snakelm.models.layers import Stage
from snakelm.models.sharding import share_of
from snakelm.models.weights import WeightSource
from snakelm.parallel.compiling import compile_stage
from snakelm.parallel.context import apply_context_parallel
from snakelm.parallel.expert import apply_expert_parallel, experts_in
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.runners import Accumulator, MicroBatch, Runner
from snakelm.parallel.stages import split_for_training


@dataclass(frozen=True)
class Shard:
    """The part of one fp32 master weight that this rank updates."""

    name: str
    weight: Weight
    box: Box
    parameter: nn.Parameter
    is_original: bool  # true on exactly one of the ranks that hold this part

    @property
    def values(self) -> Tensor:
        return _local(self.parameter)

    @property
    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None, f"{self.name} got no gradient"
        return _local(self.parameter.grad)


def held_box(weight: Weight, layout: ParallelConfig, rank: int) -> Box:
    """The part of the master weight that a rank has, if it has any."""
    rows, *rest = weight.box(layout.tensor, layout.coordinates(rank)["tensor"])
    index = layout.shard_of(rank, "optimizer_state", weight.of_expert)
    return share_of(rows, layout.shards("optimizer_state", weight.of_expert), index), *rest


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


class ShardedModel:
    def __init__(
        self,
        architecture: Architecture,
        run: RunConfig,
        mesh: Mesh,
        dtype: torch.dtype = torch.float32,
        attention: AttentionKind = "fused",
        compiled: bool = False,
        grouped_matmul: bool = False,
    ) -> None:
        self.architecture, self.mesh = architecture, mesh
        layout = mesh.layout
        layers = split_for_training(architecture, layout.stages)
        # FSDP2 also keeps the master weights.
        self._has_fsdp = layout.shards("tokens") > 1 or dtype != torch.float32
        self.stages: dict[int, Stage] = {}
        self.shards: list[Shard] = []
        for index in range(mesh.pipeline_rank, layout.stages, layout.pipeline):
            stage = architecture.build(layers[index], attention, head=index == layout.stages - 1)
            for experts in experts_in(stage):
                experts.grouped = grouped_matmul
            _divide(stage, architecture, mesh)
            if stage.is_last:
                stage.output.z_loss = run.train.z_loss
            if compiled:
                compile_stage(stage, layout.tensor > 1)
            if run.train.recompute:
                _checkpoint_activations(stage)
            if self._has_fsdp:
                _apply_fsdp(stage, mesh, dtype)
            self.stages[index] = stage.to_empty(device=mesh.device)
            self.shards += [self._describe(layers[index], *n) for n in stage.named_parameters()]
        self._shared_weights = {k: w for k, w in architecture.weights.items() if w.layers}
        # A copy of a weight may see only this rank's heads or, in sequence parallelism, its tokens.
        self._partial_copies = [
            shard
            for shard in self.shards
            if layout.tensor > 1 and shard.weight.axis is None
            if shard.weight.partial_gradient or layout.sequence
        ]
        self._runner = self._make_runner(run, dtype)

    def _own_box(self, weight: Weight) -> Box:
        return held_box(weight, self.mesh.layout, self.mesh.rank)

    def _describe(self, layers: range, name: str, parameter: nn.Parameter) -> Shard:
        mesh, weight = self.mesh, self.architecture.weights[name]
        dividing = {"pipeline", *mesh.layout.axes_dividing("optimizer_state")}
        if weight.of_expert:
            dividing.add("expert")
        if weight.axis is not None:
            dividing.add("tensor")
        is_original = (
            all(at == 0 for axis, at in mesh.coordinates.items() if axis not in dividing)
            and (layers.start == 0 or not weight.tied)
            and (weight.layers is None or weight.layers.start in layers)
        )
        return Shard(name, weight, self._own_box(weight), parameter, is_original)

    def _make_runner(self, run: RunConfig, dtype: torch.dtype) -> Runner:
        layout, device = self.mesh.layout, self.mesh.device
        if layout.pipeline == 1:
            return Accumulator(self.stages[0], layout, self._has_fsdp)
        from snakelm.parallel.pipeline import Pipeline

        samples, length = run.micro_batch_size, run.model.seq_length // layout.context
        tokens = torch.empty(samples, length, dtype=torch.int64, device=device)
        length = self.architecture.tokens_per_sample // layout.shards("sequence")
        hidden = torch.empty(samples, length, run.model.hidden_size, dtype=dtype, device=device)
        return Pipeline(self.stages, self.mesh, run.micro_batches, tokens, hidden.requires_grad_())

    def load(self, source: WeightSource) -> None:
        for shard in self.shards:
            shard.values.copy_(source.read(shard.name, shard.box))

    def backward(self, batches: Sequence[MicroBatch], scale: float) -> Tensor:
        """Leave in each shard the gradient of `scale` times the summed loss of all ranks' batches.

        Returns this rank's share of that sum, unscaled.
        """
        layout, clock = self.mesh.layout, self.mesh.clock
        with clock.span("optimizer"):
            for shard in self.shards:
                shard.parameter.grad = None
        scale *= layout.shards("tokens")  # FSDP2 averages over the ranks
        with clock.span("compute"):
            loss = self._own_share(self._runner.run(batches, scale)) / scale
        if layout.expert > 1:
            with clock.span("optimizer"):
                self._average_expert_gradients()
        if self._partial_copies:
            with clock.span("communication"):
                self._sum_copied_gradients()
        if layout.pipeline > 1:
            with clock.span("communication"):
                if self.mesh.pipeline_ends is not None:
                    self._sum_tied_gradients()
                self._sum_shared_gradients()
        return loss

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch]) -> Tensor:
        """This rank's share of the summed loss of all ranks' batches."""
        with self.mesh.clock.span("compute"):
            loss = self._own_share(self._runner.run(batches, 1.0))
        if self._has_fsdp:
            _reshard(self.stages.values())
        return loss

    def own_targets(self, batches: Sequence[MicroBatch]) -> Tensor | int:
        """This rank's share of the number of labels that count."""
        if self.mesh.tensor_rank or self.mesh.pipeline_rank:
            return 0
        return sum((batch.labels != IGNORED_LABEL).sum() for batch in batches)

    def _own_share(self, losses: list[Tensor]) -> Tensor:
        if losses and self.mesh.tensor_rank == 0:
            return torch.stack(losses).double().sum()
        return torch.zeros((), dtype=torch.float64, device=self.mesh.device)

    def _average_expert_gradients(self) -> None:
        """FSDP2 has averaged over an expert's holders, each of which served several ranks."""
        for shard in self.shards:
            if shard.weight.of_expert:
                shard.gradient.div_(self.mesh.layout.expert)

    def _sum_copied_gradients(self) -> None:
        gradients = [shard.gradient for shard in self._partial_copies]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=self.mesh.tensor.get_group())
        sums = flat.split([gradient.numel() for gradient in gradients])
        for gradient, summed in zip(gradients, sums, strict=True):
            gradient.copy_(summed.view_as(gradient))

    def _sum_tied_gradients(self) -> None:
        """Both ends then make the same update, and their copies stay equal."""
        for shard in self.shards:
            if shard.weight.tied:
                dist.all_reduce(shard.gradient, group=self.mesh.pipeline_ends)

    def _sum_shared_gradients(self) -> None:
        """Of the small tables that several stages hold. A rank without one adds zeros."""
        for name, weight in self._shared_weights.items():
            copies = [shard.gradient for shard in self.shards if shard.name == name]
            shape = [len(indices) for indices in self._own_box(weight)]
            total = sum(copies, torch.zeros(shape, device=self.mesh.device))
            if total.numel():
                dist.all_reduce(total, group=self.mesh.pipeline.get_group())
            for gradient in copies:
                gradient.copy_(total)


def _divide(stage: Stage, architecture: Architecture, mesh: Mesh) -> None:
    layout, clock = mesh.layout, mesh.clock
    if layout.expert > 1:
        apply_expert_parallel(stage, mesh.group_along(["expert"]), clock)
    if layout.tensor > 1:
        from snakelm.parallel.tensor import apply_tensor_parallel

        apply_tensor_parallel(stage, architecture, mesh.tensor, layout.sequence, clock)
    if layout.context > 1:
        apply_context_parallel(stage, layout.tensor, mesh.group_along(["context"]), clock)


def _checkpoint_activations(stage: Stage) -> None:
    for block in stage.blocks.values():
        # Dropout seeds itself, so there is no random state to put back.
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
        )


def _apply_fsdp(stage: Stage, mesh: Mesh, dtype: torch.dtype) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    from snakelm.parallel.hooks import time_fsdp

    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layout, ranks, holders = mesh.layout, mesh.for_fsdp(), mesh.for_fsdp(of_experts=True)
    # Innermost first. Fewer ranks hold an expert than the rest of its layer.
    inner: list[tuple[nn.Module, DeviceMesh]] = []
    if layout.expert > 1:
        inner += [(experts, holders) for experts in experts_in(stage)]
    inner += [(block, ranks) for block in stage.blocks.values()]
    for module, among in [*inner, (stage, ranks)]:
        # The stage's own weights are needed again as soon as the backward pass begins.
        reshards = layout.divides("weights") and module is not stage
        fully_shard(module, mesh=among, mp_policy=policy, reshard_after_forward=reshards)
        if among.size() > 1:
            time_fsdp(module, mesh.clock, gathers=layout.divides("optimizer_state"))


def _reshard(stages: Iterable[Stage]) -> None:
    """A gathered copy would miss later changes to the shards."""
    from torch.distributed.fsdp import FSDPModule

    for module in (module for stage in stages for module in stage.modules()):
        if isinstance(module, FSDPModule):
            module.reshard()
