"""The time of a training step, as the trainer takes it."""

import math
from statistics import fmean
from typing import Literal, NamedTuple

from snakelm.config import RunConfig
from snakelm.hardware.precision import muon_precision
from snakelm.kernels import GROUPED_ALIGNMENT
from snakelm.models import Architecture, training_attention
from snakelm.models.parts import Part
from snakelm.models.spec import LayerSpec
from snakelm.plan.holdings import Group, Holding, holdings, muon_rounds
from snakelm.plan.machine import Machine
from snakelm.plan.network import Network
from snakelm.plan.operations import Cost, Operations, Pass
from snakelm.plan.pipeline import StageTime, finishing_times
from snakelm.plan.rates import Rates
from snakelm.plan.schema import PlannedParts

# The host's work, in calls of one small operation.
_FSDP_PASS_CALLS = 60  # its hooks, for each group and pass
_FSDP_EXCHANGE_CALLS = 120  # to gather or to reduce a group,
_FSDP_WEIGHT_CALLS = 15  # and more for each of its weights
_RECOMPUTE_CALLS = 200
_STAGE_CALLS = 100  # for each turn of a pipeline stage
_WEIGHT_CALLS = 20  # the optimiser's, for each weight
_MUON_BYTES = 60  # that it reads and writes for each element of a shard
_PROJECTION_KERNELS = 30  # of Newton-Schulz
_PROJECTION_PASSES = 45  # over a matrix, or its Gram matrix


class _Both(NamedTuple):
    forward: Cost
    backward: Cost


class _Stage(NamedTuple):
    each: _Both  # micro-batch
    before: Cost  # once in a step: gathering the weights
    after: Cost  # and reducing the gradients


class StepModel:
    """For one model on one machine. It remembers each layer's cost, which a search meets often."""

    def __init__(self, run: RunConfig, architecture: Architecture, machine: Machine) -> None:
        """Later runs may differ from this one in layout and `recompute`, on as many ranks."""
        self.architecture, self.machine = architecture, machine
        self.precision = machine.training_precision(run)
        self.rates = Rates(machine, self.precision, machine.ranks_per_node(run.parallel.ranks, 1))
        self._features = training_attention(run)
        self._experts = set(architecture.spec.experts.values())
        self.attention: Literal["fused", "plain"] = self._attention(run)
        self._known: dict[object, tuple[_Both, Cost]] = {}

    def parts(self, run: RunConfig) -> PlannedParts:
        layout, count = run.parallel, run.micro_batches
        held = holdings(self.architecture, layout)
        stages = [self._stage(run, holding) for holding in held]
        times = [
            StageTime(stage.each.forward.seconds, stage.each.backward.seconds, stage.before.seconds)
            for stage in stages
        ]
        ranks = range(layout.pipeline)
        ends = finishing_times(times, layout.pipeline, count, self._send_seconds(run))
        drained = max(
            ends[rank] + sum(stage.after.seconds for stage in stages[rank :: layout.pipeline])
            for rank in ranks
        )
        compute, communication = (
            sum(
                count * sum(getattr(cost, part) for cost in stage.each)
                + getattr(stage.before + stage.after, part)
                for stage in stages
            )
            / layout.pipeline
            for part in ("compute", "communication")
        )
        updates = [self._update(run, held[rank :: layout.pipeline]) for rank in ranks]
        slowest, updating = max(u.seconds for u in updates), fmean(u.compute for u in updates)
        lag = self.rates.lag * compute if layout.ranks > 1 else 0.0
        return PlannedParts(
            compute=compute,
            # The ranks with less to update wait for the others.
            communication=communication + lag + self._closing(run) + slowest - updating,
            pipeline_idle=max(0.0, drained - compute - communication) * (layout.pipeline > 1),
            optimizer=updating,
        )

    def is_grouped(self, run: RunConfig) -> bool:
        """Whether experts run in a grouped matmul, as the trainer would choose."""
        units = {each.units // run.parallel.tensor for each in self._experts}
        rows = (width * self.rates.item_bytes for width in (run.model.hidden_size, *units))
        is_aligned = bool(units) and all(row % GROUPED_ALIGNMENT == 0 for row in rows)
        return is_aligned and self.machine.has_grouped_matmul(self.precision)

    def _attention(self, run: RunConfig) -> Literal["fused", "plain"]:
        """As the trainer's probe would find."""
        if run.train.attention != "auto":
            return run.train.attention
        is_fused = self.machine.has_fused_attention(self.precision, self._features.has_mask)
        return "fused" if is_fused else "plain"

    def _part(self, run: RunConfig, part: Part, lengths: tuple[int, ...]) -> tuple[_Both, Cost]:
        """Of a layer or an end of the model, and what activation checkpointing would add."""
        layout = run.parallel
        inner = layout.expert, layout.context, layout.tensor, layout.sequence
        if (key := (part, lengths, run.micro_batch_size, inner)) not in self._known:
            timer = Operations(run, self.rates, self.attention == "fused", self.is_grouped(run))
            for length in lengths:
                part.time(timer, length // layout.context)
            self._known[key] = _Both(timer.forward.cost, timer.backward.cost), timer.recomputed
        return self._known[key]

    def _stage(self, run: RunConfig, holding: Holding) -> _Stage:
        layout, rates, layers = run.parallel, self.rates, holding.layers
        spec = self.architecture.spec
        parts: list[tuple[Part, tuple[int, ...], int]] = [
            (stack.layer, (stack.length,), len(stack.layers)) for stack, _, _ in holding.stacks
        ]
        if layers.start == 0:
            parts.append((spec.embedding, spec.lengths, 1))
        if holding.is_last:
            parts.append((spec.head, spec.lengths[-1:], 1))
        forward, backward = Pass(rates, 0), Pass(rates, 0)
        for part, lengths, times in parts:
            both, again = self._part(run, part, lengths)
            forward.add(both.forward, times)
            backward.add(both.backward, times)
            if run.train.recompute and isinstance(part, LayerSpec):
                backward.add(again, times)
                backward.call(times * _RECOMPUTE_CALLS)
        for each in (forward, backward):
            each.call(_STAGE_CALLS * (layout.pipeline > 1))
        if layout.shards("tokens") > 1 or rates.item_bytes < 4:
            return self._with_fsdp(run, holding, forward, backward)
        later = 1 - 1 / run.micro_batches  # all but the first add to a gradient
        for group, times in holding.groups:
            backward.move(12 * times * group.count * later, times * group.tensors * later)
        return _Stage(_Both(forward.cost, backward.cost), Cost(), Cost())

    def _with_fsdp(self, run: RunConfig, holding: Holding, forward: Pass, backward: Pass) -> _Stage:
        """FSDP2 keeps fp32 master weights, gathers a working copy, and reduces in fp32."""
        layout, item = run.parallel, self.rates.item_bytes
        for each in (forward, backward):
            each.call(sum(times for _, times in holding.groups) * _FSDP_PASS_CALLS)
        cover = {each: each.cost.compute for each in (forward, backward)}

        def exchange(groups: list[tuple[Group, int]], beside: Pass, reduces: bool) -> Cost:
            """On an accelerator, all but one group's traffic can hide behind the pass `beside`."""
            own, count = Pass(self.rates, 0), sum(times for _, times in groups)
            for group, times in groups:
                self._exchange(run, group, times, reduces, own)
            seconds = own.cost.communication
            # A pipeline reduces only after its last backward pass.
            if seconds and not (self.rates.is_cpu or (reduces and layout.pipeline > 1)):
                hidden = min(seconds - seconds / count, cover[beside])
                cover[beside] -= hidden  # the link carries one exchange at a time
                seconds -= hidden
            if layout.shards("tokens") == 1 or not (reduces or layout.zero):
                return own.cost
            return Cost(0, own.cost.compute + seconds)

        before = exchange(holding.groups, forward, reduces=False)
        after, later = exchange(holding.groups, backward, reduces=True), 1 - 1 / run.micro_batches
        for group, times in holding.groups if later else ():
            if layout.divides("gradients"):
                size = 12 * later * group.count / group.shards
            else:  # the whole gradient is kept in fp32, and added to
                size = group.count * (12 * later + (0 if item == 4 else item + 4))
            backward.move(times * size, times * group.tensors * later)
        if layout.divides("gradients"):
            backward.add(after)
            after = Cost()
        if layout.divides("weights"):
            forward.add(before)
            backward.add(exchange(holding.layer_groups, backward, reduces=False))
            before = Cost()
        return _Stage(_Both(forward.cost, backward.cost), before, after)

    def _exchange(
        self, run: RunConfig, group: Group, times: int, reduces: bool, work: Pass
    ) -> None:
        """Gathering the weights of so many like groups, or reducing their gradients."""
        item, shards, weights = self.rates.item_bytes, group.shards, group.count
        size = weights * (4 if reduces else item)
        work.call(times * (_FSDP_EXCHANGE_CALLS + group.tensors * _FSDP_WEIGHT_CALLS))
        if reduces:  # copied into one buffer, and divided
            work.move(times * (weights * (item + 4) + 2 * size / shards), times)
        else:  # cast into one buffer, and copied out of the gathered one
            work.move(times * ((weights * 4 + size) / shards + 2 * size * (shards > 1)), times)
        network = Network(self.rates, run.parallel)
        axes = run.parallel.axes_dividing("tokens", group.of_experts)
        if (ranks := network.ranks(axes)) > 1 and weights and (reduces or shards > 1):
            link = network.link(axes)
            reduction = link.reduce_scatter if shards > 1 else link.all_reduce
            work.exchange(times * (reduction if reduces else link.gather)(size, ranks), 0)

    def _update(self, run: RunConfig, held: list[Holding]) -> Cost:
        update, by_adam = Pass(self.rates, 0), sum(holding.by_adam(run) for holding in held)
        update.run("adamw", by_adam)
        for group, times in (each for holding in held for each in holding.groups):
            update.call(times * group.tensors * _WEIGHT_CALLS)
            if group.of_experts:  # FSDP2's mean was over too few ranks
                update.move(8 * times * group.count / group.shards, times * group.tensors)
        if by_muon := sum(holding.updated for holding in held) - by_adam:
            update.move(_MUON_BYTES * by_muon)
            update.add(self._orthogonalizing(run, held))
        return update.cost

    def _orthogonalizing(self, run: RunConfig, held: list[Holding]) -> Cost:
        """Each round of Muon's lasts as long as its first batch, which is its costliest."""
        layout, network, work = run.parallel, Network(self.rates, run.parallel), Pass(self.rates, 0)
        rates = self.rates.in_precision(muon_precision(self.precision))
        for batches, of_experts in muon_rounds(run, held):
            holding = (*layout.axes_dividing("optimizer_state", of_experts), "tensor")
            copying = [a for a in layout.axes_dividing("tokens", of_experts) if a not in holding]
            holders, replicas = network.ranks(holding), network.ranks(copying)
            first, size = batches[0], batches[0].elements * rates.item_bytes
            seconds = first.flops * rates.kernels["product"].forward
            work.busy(seconds, _PROJECTION_KERNELS * len(first.sides))
            if rates.is_cpu:  # which reads the operands first, and takes a matrix at a time
                work.move(_PROJECTION_PASSES * size, _PROJECTION_KERNELS * len(first.members))
            if holders > 1:  # to the rank, and back
                work.exchange(2 * network.all_to_all(holding, size))
            if replicas > 1:  # a broadcast from each replica that had work
                each = network.link(copying).gather(size, replicas)
                work.exchange(math.ceil(len(batches) / holders) * each)
        return work.cost

    def _closing(self, run: RunConfig) -> float:
        """The sums that end a step: of the tied embedding's gradients, and of a few numbers."""
        layout, tokens = run.parallel, self.architecture.spec.embedding.tokens
        if layout.ranks == 1:
            return 0.0
        network = Network(self.rates, layout)
        sums = 2 + layout.sequence + (layout.pipeline > 1) + bool(self._experts)
        seconds = sums * network.link([*layout.axes]).all_reduce(0, layout.ranks)
        if layout.pipeline > 1 and tokens.tied:
            shares = layout.tensor * layout.shards("optimizer_state")
            size = 4 * tokens.shape[0] * tokens.shape[1] / shares
            seconds += network.link(["pipeline"]).all_reduce(size, 2)
        return seconds

    def _send_seconds(self, run: RunConfig) -> float:
        layout = run.parallel
        if layout.pipeline == 1:
            return 0.0
        length = self.architecture.tokens_per_sample / layout.shards("sequence")
        size = run.micro_batch_size * length * run.model.hidden_size * self.rates.item_bytes
        return Network(self.rates, layout).link(["pipeline"]).send(size)
