"""The time of generating: the prompts at once, and then a token at a time."""

import math
from typing import NamedTuple

from snakelm.config import RunConfig
from snakelm.models import Architecture
from snakelm.plan.machine import Machine
from snakelm.plan.operations import Operations
from snakelm.plan.rates import Rates
from snakelm.tracking.records import GemmTiming

_FEW_ROWS = 16
_STORED_BYTES = {"int8": 1.0, "int4": 0.5}
_UNPACKING_BYTES = {"int8": 0, "int4": 4}  # that splitting bytes into nibbles moves


class Batch(NamedTuple):
    prompts: int
    prompt_tokens: int
    new_tokens: int


class _Generating(Operations):
    """A forward pass, whose weights may be quantised and whose products may have been timed."""

    quantize: str | None = None
    cached: int = 0  # keys of earlier tokens. With none, this is the prefill
    is_profiled = False

    def weight_product(self, m: int, k: int, n: int, is_output: bool = False) -> None:
        quantize = None if is_output else self.quantize
        seconds = self._estimate(m, k, n, quantize)
        if timings := self._timings(k, n, quantize):
            nearest = min(timings, key=lambda timing: abs(math.log(timing.m / m)))
            measured = nearest.milliseconds[nearest.winner] / 1000
            seconds *= measured / self._estimate(nearest.m, k, n, quantize)
            self.is_profiled = True
        self.forward.busy(seconds)

    def projects(self, attention: str, projection: str) -> bool:
        """A source's keys and values are made once."""
        return not (self.cached and attention.endswith("cross") and projection == "key_value")

    def attention(self, queries: int, keys: int, is_causal: bool) -> None:
        if not self.cached:
            return super().attention(queries, keys, is_causal)
        width = self.samples * self.config.heads * self.config.head_size / self.tensor
        seen = self.cached if is_causal or not self.architecture.has_encoder else keys
        kernels = 3 if self.is_fused else 8
        return self.forward.busy(2 * width * seen * self.item / self.rates.bandwidth, kernels)

    def _estimate(self, m: int, k: int, n: int, quantize: str | None) -> float:
        rates, size = self.rates, float(self.item)
        expanding = 0.0
        if quantize and rates.is_cpu and m <= _FEW_ROWS:  # straight from the integers
            size = _STORED_BYTES[quantize]
        elif quantize:
            moved = _STORED_BYTES[quantize] + _UNPACKING_BYTES[quantize] + self.item
            expanding = k * n * moved / rates.bandwidth
        if m > _FEW_ROWS:
            return expanding + self.product_seconds(m, k, n)
        arithmetic = 2 * m * k * n * rates.kernels["product"].forward
        return expanding + max(arithmetic, k * n * size / rates.decoding_bandwidth)

    def _timings(self, k: int, n: int, quantize: str | None) -> list[GemmTiming]:
        profile = self.rates.machine.profile
        if not profile or profile.dtype != self.rates.precision:
            return []
        return [
            timing
            for timing in profile.products
            if (timing.count, timing.k, timing.n) == (1, k, n)
            and next((q for q in _STORED_BYTES if timing.winner.startswith(q)), None) == quantize
        ]


def generation_seconds(
    run: RunConfig, architecture: Architecture, machine: Machine, rates: Rates, batch: Batch
) -> tuple[float, float]:
    """Of the prefill, and of the mean decoding step. A pipeline's stages work one at a time."""
    settings, config = run.inference, architecture.config
    is_fused = machine.has_fused_attention(rates.precision)
    source = batch.prompt_tokens if architecture.has_encoder else 0
    prefill, step = (
        _Generating(architecture, rates, batch.prompts, settings.tensor, is_fused, trains=False)
        for _ in range(2)
    )
    prefill.quantize = step.quantize = settings.quantize
    step.cached = (1 if source else batch.prompt_tokens) + settings.beams * batch.new_tokens // 2
    for each, length in ((prefill, batch.prompt_tokens), (step, settings.beams)):
        each.lookup(length)
        for layer in range(config.depth):
            if layer >= config.layers:
                each.layer(layer, length if each is step else 1, source)
            elif each is prefill or not source:
                each.layer(layer, length)
        each.logits(length if each is step else 1)
        if settings.pipeline > 1:
            is_spread = machine.nodes(settings.ranks, settings.tensor) > 1
            link = rates.between_nodes.shared(settings.tensor) if is_spread else rates.within_node
            size = batch.prompts * length * config.hidden_size * rates.item_bytes
            each.forward.exchange((settings.pipeline - 1) * link.send(size) + link.send(0), 2)
    if step.is_profiled:
        rates.assumptions.append("Generation's products take the GEMM profile's times.")
    return prefill.forward.cost.seconds, step.forward.cost.seconds
