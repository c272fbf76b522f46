"""A layout: the `parallel` section, its named axes, and what each of them divides.

A new axis is a key, an entry of `axes`, and its place in `axes_dividing`. The mesh and the planner
read those.
"""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, model_validator

from snakelm.config.limits import Ranks
from snakelm.config.section import Section

Axis = Literal["pipeline", "data", "expert", "context", "tensor"]
# "weights" and the two after it are those of a rank's tensor-parallel slice of its stages.
# "tokens" are those of a step: gradients are summed over the ranks that divide them.
Divided = Literal["samples", "tokens", "sequence", "weights", "gradients", "optimizer_state"]


class ParallelConfig(Section):
    data: Ranks = 1
    """Data parallelism (DP): copies of the model, each with its own samples."""
    tensor: Ranks = 1
    """Tensor parallelism (TP): ranks that share each layer, the embedding and the loss. It must
    divide `heads` and `ffn_size`, and a group must lie within one node."""
    pipeline: Ranks = 1
    """Pipeline parallelism (PP): ranks that share the layers, which need not divide evenly."""
    expert: Ranks = 1
    """Expert parallelism (EP): so many of the `data` ranks share each layer's experts, and send
    each other tokens by all-to-all. It adds no ranks, and divides `data` and `model.experts`."""
    context: Ranks = 1
    """Context parallelism (CP): ranks that share each sample's tokens, and attention's heads, as in
    DeepSpeed Ulysses. It must divide `seq_length`, and `heads` / `tensor`. Not for T5."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """The ZeRO stage. The `data` x `context` ranks shard nothing (0), master weights and optimiser
    state (1), gradients too (2), or working weights too (3). With a pipeline, 0 or 1."""
    sequence: bool = False
    """Sequence parallelism: the `tensor` ranks also share the sequence in norms and dropout, which
    saves activation memory."""
    schedule: Literal["1f1b", "interleaved"] = "1f1b"
    """The pipeline's. `interleaved` has a smaller pipeline bubble, and sends more messages."""
    interleave: Annotated[int, Field(ge=2)] = 2
    """Virtual stages on each rank, in the interleaved schedule."""
    timeout_seconds: PositiveFloat = 600.0
    """How long a step may take before a rank counts as hung."""
    io_timeout_seconds: PositiveFloat = 3600.0
    """The same, for reading or writing a checkpoint."""

    @property
    def axes(self) -> dict[Axis, int]:
        """Their sizes, outermost first. `data` and `expert` make up the data-parallel ranks."""
        return {
            "pipeline": self.pipeline,
            "data": self.data // self.expert,
            "expert": self.expert,
            "context": self.context,
            "tensor": self.tensor,
        }

    def axes_dividing(self, what: Divided, of_expert: bool = False) -> tuple[Axis, ...]:
        """For the whole of a step. An axis may have only one rank.

        With `of_expert`, among the ranks that hold one expert.
        """
        samples: tuple[Axis, ...] = ("data",) if of_expert else ("data", "expert")
        tokens: tuple[Axis, ...] = (*samples, "context")
        match what:
            case "samples":
                return samples
            case "tokens":
                return tokens
            case "sequence":  # outside the tensor-parallel regions
                return ("context", "tensor") if self.sequence else ("context",)
            case "optimizer_state":  # with the fp32 master weights
                return tokens if self.zero >= 1 else ()
            case "gradients":
                return tokens if self.zero >= 2 else ()
            case "weights":
                return tokens if self.zero == 3 else ()

    def divides(self, what: Divided) -> bool:
        return bool(self.axes_dividing(what))

    def shards(self, what: Divided, of_expert: bool = False) -> int:
        """How many parts it is divided into."""
        return math.prod(self.axes[axis] for axis in self.axes_dividing(what, of_expert))

    def coordinates(self, rank: int) -> dict[Axis, int]:
        found: dict[Axis, int] = {}
        for axis, size in reversed(self.axes.items()):
            rank, found[axis] = divmod(rank, size)
        return found

    def shard_of(self, rank: int, what: Divided, of_expert: bool = False) -> int:
        """Which of the parts that rank has."""
        index, coordinates = 0, self.coordinates(rank)
        for axis in self.axes_dividing(what, of_expert):
            index = index * self.axes[axis] + coordinates[axis]
        return index

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    @property
    def stages(self) -> int:
        interleaved = self.pipeline > 1 and self.schedule == "interleaved"
        return self.pipeline * (self.interleave if interleaved else 1)

    def __str__(self) -> str:
        data = f"DP {self.data}" + (f" (EP {self.expert})" if self.expert > 1 else "")
        data += f" x CP {self.context}" if self.context > 1 else ""
        return f"{data} x TP {self.tensor} x PP {self.pipeline}, ZeRO-{self.zero}"

    @model_validator(mode="after")
    def _check(self) -> "ParallelConfig":
        if self.data % self.expert:
            raise ValueError(
                f"expert ({self.expert}) must divide data ({self.data}), since the data-parallel "
                "ranks hold the experts. Set parallel.expert to "
                f"{math.gcd(self.expert, self.data)}, or parallel.data to a multiple of "
                f"{self.expert}."
            )
        if self.pipeline > 1 and self.zero > 1:
            raise ValueError(
                f"zero {self.zero} saves no memory with pipeline {self.pipeline}, since a stage "
                "keeps its weights and gradients for the whole step. Set parallel.zero to 1."
            )
        return self
