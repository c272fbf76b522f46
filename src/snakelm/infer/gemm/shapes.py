"""The GEMMs of generating with a model, and the method that a profile picks for each."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.kernels import OUTPUT_BITS
from snakelm.kernels.quantized import default_groups
from snakelm.models import Architecture
from snakelm.models.layers import Linear, Side


@dataclass(frozen=True)
class Workload:
    """A batch to generate for."""

    prompts: int
    longest_prompt: int
    new_tokens: int
    beams: int = 1

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], new_tokens: int, beams: int = 1) -> "Workload":
        return cls(len(prompts), max(map(len, prompts)), new_tokens, beams)

    @property
    def sequences(self) -> int:
        """In a decoding step. The beams of a prompt share its prefill."""
        return self.prompts * self.beams


@dataclass(frozen=True)
class Shape:
    """One call to time: `count` GEMMs [m, k] x [k, n]."""

    name: str
    m: int
    k: int
    n: int
    count: int = 1
    batched: bool = False  # of activations by activations, with no weight to lay out
    bias: bool = False
    bits: int | None = None  # of a quantised weight
    groups: int = 1  # and its scales in a row
    graphed: bool = True  # whether decoding on an accelerator replays it from a graph

    @property
    def flops(self) -> int:
        return 2 * self.count * self.m * self.k * self.n

    def weight_bytes(self, itemsize: int) -> int:
        """Without scales."""
        return math.ceil(self.count * self.n * self.k * (self.bits or 8 * itemsize) / 8)


@dataclass(frozen=True)
class Gemm:
    """[m, k] x [k, n] on one tensor-parallel rank. Only m depends on the workload."""

    name: str
    k: int
    n: int
    modules: tuple[str, ...] = ()  # that compute it: one in each layer, or in each expert
    last_position_only: bool = False  # as for the logits
    bias: bool = True  # in the same call, and not after a sum over ranks
    bits: int | None = None
    groups: int = 1
    side: Side | None = None  # in a model with an encoder
    experts: int = 0  # of a layer, if it is theirs
    per_token: int = 0  # of those
    graphed: bool = True

    def spread(self, tokens: int) -> tuple[int, int]:
        """(m, how often) in a layer. Of experts, the means if tokens choose evenly at random."""
        if not self.experts:
            return tokens, 1
        chosen = self.experts * (1 - (1 - self.per_token / self.experts) ** tokens)
        return round(tokens * self.per_token / chosen), round(chosen)

    def calls(self, workload: Workload) -> list[tuple[int, int]]:
        """(m, how often) for the prefill and for the decoding steps."""
        one_position = self.last_position_only or self.side == "target"
        prefill = self.spread(workload.prompts * (1 if one_position else workload.longest_prompt))
        rows, in_a_step = self.spread(workload.sequences)
        steps = (rows, in_a_step * (workload.new_tokens - 1))
        return [prefill] if self.side == "source" else [prefill, steps]

    def shape(self, m: int) -> Shape:
        shape = Shape(self.name, m, self.k, self.n, bias=self.bias, graphed=self.graphed)
        return replace(shape, bits=self.bits, groups=self.groups)

    def quantized(self, bits: int | None, groups: int | None = None) -> "Gemm":
        """As it is in a quantised model, where the output layer has bits of its own."""
        if bits is None:
            return self
        bits = OUTPUT_BITS if self.last_position_only else bits
        return replace(self, bits=bits, groups=groups or default_groups(self.k, bits))


def gemms_of(architecture: Architecture, tensor_ranks: int) -> list[Gemm]:
    model = architecture.build()
    modules: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            name, side = re.sub(r"^blocks\.|\b\d+\.", "", path), model.side_of(path)
            modules.setdefault(f"{side}.{name}" if side else name, []).append(path)
    modules["logits"] = [path for path, module in model.named_modules() if module is model.output]
    gemms, mixtures = [], list(architecture.spec.experts.values())
    for name, paths in modules.items():
        weight, is_output = architecture.weights[f"{paths[0]}.weight"], name == "logits"
        n, k = map(len, weight.box(tensor_ranks, 0))
        bias = f"{paths[0]}.bias" in architecture.weights and k == weight.shape[1]
        side = model.side_of(paths[0])
        gemm = Gemm(name, k, n, tuple(paths), is_output, bias, side=side, graphed=not mixtures)
        if weight.of_expert:
            gemm = replace(gemm, experts=mixtures[0].count, per_token=mixtures[0].per_token)
        gemms.append(gemm)
    return gemms


def choose_method(
    gemm: Gemm, workload: Workload, timings: Sequence[GemmTiming], available: Collection[str]
) -> str:
    """The winner at the nearest profiled shape, or else the first of those available.

    A weight is held in one layout. So if prefill and decoding have different winners, the one
    that takes less time over the whole workload does both.
    """
    default = next(iter(available))
    own = [timing for timing in timings if timing.name == gemm.name]
    if not own:
        return default
    phases = [(_nearest(own, m, gemm), m * count) for m, count in gemm.calls(workload) if count]

    def milliseconds(method: str) -> float:
        return sum(t.milliseconds.get(method, math.inf) * rows / t.m for t, rows in phases)

    winners = [timing.winner for timing, _ in phases if timing.winner in available]
    return min(winners, key=milliseconds, default=default)


def _nearest(timings: Sequence[GemmTiming], m: int, gemm: Gemm) -> GemmTiming:
    def distance(timing: GemmTiming) -> tuple[float, int]:
        ratios = (timing.m / m, timing.k / gemm.k, timing.n / gemm.n)
        # A tie goes to the larger: one row is a special case in every library.
        return sum(abs(math.log2(ratio)) for ratio in ratios), -timing.m

    return min(timings, key=distance)
