"""A mixture of experts (MoE), in the place of a layer's MLP. `experts.py` builds its modules."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from snakelm.config import ModelConfig
from snakelm.models.costs import Footprint, Operation, Timer
from snakelm.models.fused_parts import SwiGLUSpec
from snakelm.models.parts import Part, weights_of
from snakelm.models.sharding import Weight, Weights

_ROUTING_KERNELS = 24  # that choose, count and sort, and add to the load-balancing loss
_SORTING_KERNELS = 10


@dataclass(frozen=True, eq=False)
class ExpertsSpec(Part):
    """A router sends each token to its top-k experts, however many others it sends there."""

    config: ModelConfig
    count: int
    per_token: int
    units: int  # of each
    normalizes: bool = True  # whether the chosen experts' probabilities are scaled to add up to 1
    shared_count: int = 0  # of further experts, which every token passes

    @cached_property
    def expert(self) -> SwiGLUSpec:
        return SwiGLUSpec(self.config, bias=False, units=self.units)

    @cached_property
    def shared(self) -> SwiGLUSpec | None:
        """All shared experts, as one MLP."""
        units = self.shared_count * self.units
        return replace(self.expert, units=units) if units else None

    @property
    def router(self) -> Weight:
        shape = (self.count, self.config.hidden_size)
        return Weight(shape, std=self.config.init_std, partial_gradient=True)

    @property
    def idle_parameters(self) -> int:
        """Of the experts that a token is not sent to."""
        each = sum(math.prod(weight.shape) for weight in self.expert.weights().values())
        return (self.count - self.per_token) * each

    def expected_chosen(self, tokens: int) -> float:
        """How many experts get any of so many tokens, if all choices are as likely."""
        return self.count * (1 - (1 - self.per_token / self.count) ** tokens)

    def weights(self) -> Weights:
        routed = weights_of((f"experts.{number}", self.expert) for number in range(self.count))
        return (
            {"router.weight": self.router}
            | {name: replace(weight, of_expert=True) for name, weight in routed.items()}
            | weights_of([("shared", self.shared)] if self.shared else [])
        )

    def flops(self, length: int) -> int:
        routing = 2 * length * math.prod(self.router.shape)
        return routing + self.expert.flops(length) * (self.per_token + self.shared_count)

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        tokens, whole = sizes.samples * length, sizes.whole(length)
        rows, widened = self.per_token * whole, whole * 4 // sizes.itemsize * (sizes.itemsize < 4)
        choices = tokens * (4 * self.count + 32 * self.per_token)  # with their shares and order
        operations = [
            Operation(whole, whole + widened, whole + 2 * widened, math.prod(self.router.shape)),
            Operation(choices, whole + choices, whole + 8 * tokens * self.count),
            *(each._replace(of_experts=True) for each in self._routed_memory(sizes, length)),
            Operation(rows, 2 * whole + rows, whole * (1 + bool(self.shared)) + 2 * rows),
        ]
        if sizes.is_inference and sizes.on_cpu:  # one kernel takes a few rows at a time
            operations = [Operation(0, 3 * whole + 4 * tokens * self.count)]
        if self.shared:  # beside the routed experts' output, or its gradient
            up, *rest = self.shared.memory(sizes, length)
            for each in (up._replace(kept=0), *rest):
                operations.append(each._replace(forward=each.forward + whole))
        return operations

    def _routed_memory(self, sizes: Footprint, length: int) -> list[Operation]:
        """The experts keep a row for each token and choice, and both halves of its units."""
        whole, own = sizes.whole(length), self.count // sizes.expert
        sent, load = self.per_token * whole, sizes.expert_load
        rows = round(load * sent)
        units = round(load * self.per_token * sizes.split(length, self.units))
        down = own * self.units * self.config.hidden_size // sizes.tensor
        stacked = down * sizes.itemsize * sizes.grouped_matmul
        beside = whole + sent * (sizes.expert > 1)
        work = max(2 * units + 2 * stacked, 3 * units + rows + stacked)
        gating = (3 if sizes.on_cpu else 4) * units
        operations = [
            Operation(0, 0, 2 * rows + 2 * units + 2 * stacked, 2 * down),
            Operation(
                rows + 2 * units, beside + rows + work, max(rows + units + stacked, gating), down
            ),
        ]
        if sizes.expert > 1:  # in the order of their ranks again, and back with those
            operations.append(Operation(0, beside + rows + sent, sent + rows))
        return operations

    def time(self, timer: Timer, length: int) -> None:
        tokens, hidden = timer.samples * length, self.config.hidden_size
        rows, own = self.per_token * tokens, self.count // timer.expert
        whole, sent = tokens * hidden, rows * hidden
        timer.enter(length)
        timer.fp32_matmul(tokens, hidden, self.count)
        timer.run("softmax", tokens * self.count)
        scores = tokens * self.count * 4 / timer.itemsize
        timer.move(6 * scores, 6 * scores + 3 * whole, kernels=_ROUTING_KERNELS)
        timer.move(2 * sent, sent + whole)
        timer.share_group_sizes()
        if timer.expert > 1:
            timer.all_to_all("expert", sent)
        if timer.expert > 1 and own > 1:  # sorted by expert, and later by rank again
            timer.move(4 * sent, 4 * sent, kernels=_SORTING_KERNELS)
        projections = self.expert.projections.values()
        up, down = (each.weight.local_shape(timer.tensor) for each in projections)
        timer.grouped_matmul(rows, up[1], up[0], own)
        self.expert.time_gating(timer, rows)
        timer.grouped_matmul(rows, down[1], down[0], own)
        if timer.expert > 1:
            timer.all_to_all("expert", sent)
        timer.move(sent + whole, 8 * sent, kernels=4)  # weighted by the shares, which learn too
        timer.recompute_to_here()
        if self.shared:
            units = self.shared_count * down[1]
            timer.matmul(tokens, hidden, 2 * units)
            self.shared.time_gating(timer, tokens)
            timer.recompute_to_here()
            timer.matmul(tokens, units, hidden)
            timer.move(3 * whole, 3 * whole)
        timer.leave(length)
