"""A mixture of experts (MoE), in the place of a layer's MLP. `experts.py` builds its modules."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from snakelm.config import ModelConfig
from snakelm.models.costs import Footprint, Operation, Timer
from snakelm.models.fused_parts import SwiGLUSpec
from snakelm.models.parts import Part, weights_of
from snakelm.models.sharding import Weight, Weights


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
        return self.expert.memory(sizes, length * (self.per_token + self.shared_count))

    def time(self, timer: Timer, length: int) -> None:
        self.expert.time(timer, length * (self.per_token + self.shared_count))
