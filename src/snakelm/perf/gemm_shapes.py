"""The matrix products of generating with a model, and the method that a profile picks for each."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from snakelm.kernels.linear import DEFAULT_METHOD
from snakelm.models import Architecture
from snakelm.models.layers import Linear
from snakelm.tracking.records import GemmTiming

_OUTPUT_LAYER = "tokens"


@dataclass(frozen=True)
class Workload:
    """A batch to generate for."""

    prompts: int
    longest_prompt: int
    new_tokens: int

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], new_tokens: int) -> "Workload":
        return cls(len(prompts), max(map(len, prompts)), new_tokens)


@dataclass(frozen=True)
class Product:
    """[m, k] x [k, n] on one tensor-parallel rank. Only m depends on the workload."""

    name: str
    k: int
    n: int
    modules: tuple[str, ...]  # that compute it: one in each layer
    last_position_only: bool  # as for the logits

    def calls(self, workload: Workload) -> list[tuple[int, int]]:
        """(m, how often) for the prefill and for the decoding steps."""
        positions = 1 if self.last_position_only else workload.longest_prompt
        return [(workload.prompts * positions, 1), (workload.prompts, workload.new_tokens - 1)]


def products_of(architecture: Architecture, tensor_ranks: int) -> list[Product]:
    modules: dict[str, list[str]] = {}
    for path, module in architecture.build().named_modules():
        if isinstance(module, Linear):
            modules.setdefault(re.sub(r"^blocks\.\d+\.", "", path), []).append(path)
    products = []
    for name, paths in (modules | {"logits": [_OUTPUT_LAYER]}).items():
        n, k = map(len, architecture.weights[f"{paths[0]}.weight"].box(tensor_ranks, 0))
        products.append(Product(name, k, n, tuple(paths), paths == [_OUTPUT_LAYER]))
    return products


def choose_method(
    product: Product, workload: Workload, timings: Sequence[GemmTiming], available: Collection[str]
) -> str:
    """The winner at the nearest profiled shape.

    A weight is held in one layout. So if prefill and decoding have different winners, the one
    that takes less time over the whole workload does both.
    """
    own = [timing for timing in timings if timing.name == product.name]
    if not own:
        return DEFAULT_METHOD
    phases = [
        (_nearest(own, m, product), m * count) for m, count in product.calls(workload) if count
    ]

    def milliseconds(method: str) -> float:
        return sum(t.milliseconds.get(method, math.inf) * rows / t.m for t, rows in phases)

    winners = [timing.winner for timing, _ in phases if timing.winner in available]
    return min(winners, key=milliseconds, default=DEFAULT_METHOD)


def _nearest(timings: Sequence[GemmTiming], m: int, product: Product) -> GemmTiming:
    def distance(timing: GemmTiming) -> tuple[float, int]:
        ratios = (timing.m / m, timing.k / product.k, timing.n / product.n)
        # A tie goes to the larger: one row is a special case in every library.
        return sum(abs(math.log2(ratio)) for ratio in ratios), -timing.m

    return min(timings, key=distance)
