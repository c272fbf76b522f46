"""Racing the methods on one GEMM, from a small slice of it up to the whole."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.hardware import tunable
from snakelm.hardware.device import seconds_per_call
from snakelm.hardware.gemm_profile import GemmTiming
from snakelm.infer.gemm.shapes import Shape
from snakelm.infer.graph import record
from snakelm.kernels.linear import METHODS, Method, available_methods
from snakelm.kernels.quantized import Quantized, quantize

_FIRST_SLICE_FLOPS = 2**27  # a fraction of a second, even where 16-bit GEMMs are emulated
_LARGEST_OPERAND_BYTES = 2**29
_LONGEST_CALL_SECONDS = 0.5
_HOPELESS_RATIO = 4
_CHEAP_SECONDS = 0.02  # a method that needs less for the whole GEMM is never dropped
_MOST_COPIES = 512
_ROUNDS = 3
_ROUND_SECONDS = 0.003
_MOST_GRAPHED_ROWS, _FEWEST_GRAPHED_CALLS = 16, 8
_DISTINCT_ROWS = 251  # repeated: drawing a whole large weight takes longer than timing it
_CHECKED_ROWS, _CHECKED_OUTPUTS = 8, 256
_TOLERANCE = {torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of outputs near 1
_BATCHED: Method[Any, Any] = Method(Tensor.contiguous, lambda x, other, _: x @ other.mT)


def slices_of(shape: Shape, itemsize: int) -> list[Shape]:
    """Growing parts, each about 8 times the one before. The last is the whole, if it fits."""

    def halved(part: Shape) -> Shape:
        if part.m > part.n:
            return replace(part, m=math.ceil(part.m / 2))
        return replace(part, n=math.ceil(part.n / 2))

    def is_divisible(part: Shape) -> bool:
        return max(part.m, part.n) > 16

    def largest_operand(part: Shape) -> int:
        return part.count * itemsize * max(part.m * part.k, part.k * part.n, part.m * part.n)

    while largest_operand(shape) > _LARGEST_OPERAND_BYTES and is_divisible(shape):
        shape = halved(shape)
    parts = [shape]
    while parts[0].flops > _FIRST_SLICE_FLOPS and is_divisible(parts[0]):
        parts.insert(0, halved(halved(halved(parts[0]))))
    return parts


def still_hopeful(whole_seconds: Mapping[str, float]) -> list[str]:
    """The methods that are worth a larger slice, given their projected times for the whole."""
    limit = max(_HOPELESS_RATIO * min(whole_seconds.values()), _CHEAP_SECONDS)
    return [name for name, seconds in whole_seconds.items() if seconds <= limit]


def time_shapes(
    shapes: list[Shape], device: torch.device, dtype: torch.dtype, cold_bytes: int
) -> Iterator[GemmTiming]:
    """In generation, `cold_bytes` of other weights pass through the cache between two uses."""
    for _, alike in itertools.groupby(shapes, key=lambda shape: replace(shape, m=0)):
        same_weight = list(alike)
        race = _Race(same_weight[0], device, dtype, cold_bytes)
        yield from map(race.run, same_weight)


class _Race:
    """A random weight, on which the methods are checked and timed for any number of rows."""

    def __init__(
        self, shape: Shape, device: torch.device, dtype: torch.dtype, cold_bytes: int
    ) -> None:
        self._shape, self._device, self._dtype = shape, device, dtype
        rows = torch.randn(_DISTINCT_ROWS, shape.k, device=device).mul_(shape.k**-0.5).to(dtype)
        self._rows = quantize(rows, shape.bits, shape.groups) if shape.bits else rows
        self._methods = {"batched": _BATCHED} if shape.batched else self._entrants()
        if isinstance(self._rows, Quantized):
            rows = self._rows.dequantize(torch.float32)
        self._exact_rows = rows.cpu().double()
        self._bias = torch.randn(shape.n, device=device).to(dtype) if shape.bias else None
        whole_bytes = shape.weight_bytes(dtype.itemsize)
        self._copies = (
            1 if shape.batched else min(math.ceil(cold_bytes / whole_bytes), _MOST_COPIES)
        )
        self._whole_weights: dict[str, Iterator[Any]] = {}

    def run(self, shape: Shape) -> GemmTiming:
        hopeful = list(self._methods)
        whole_seconds: dict[str, float] = {}
        timed_whole: list[str] = []
        tuned: list[str] = []
        for part in slices_of(shape, self._dtype.itemsize):
            share = part.flops / shape.flops
            if whole_seconds and share * whole_seconds[hopeful[0]] > _LONGEST_CALL_SECONDS:
                break
            seconds, tuned = self._time(hopeful, part, tune=part == shape)
            projected = {name: each / share for name, each in seconds.items()}
            whole_seconds |= projected
            hopeful = sorted(still_hopeful(projected), key=projected.__getitem__)
            timed_whole = list(seconds) if part == shape else []
        names = [name for name in self._methods if name in whole_seconds]
        return GemmTiming(
            name=shape.name,
            count=shape.count,
            m=shape.m,
            k=shape.k,
            n=shape.n,
            milliseconds={name: 1000 * whole_seconds[name] for name in names},
            winner=hopeful[0],
            extrapolated=[name for name in names if name not in timed_whole],
            tuned=tuned,
        )

    def _entrants(self) -> dict[str, Method[Any, Any]]:
        """Without those that would only stand in for the plain way, at this shape."""
        methods = available_methods(self._device, self._dtype, self._shape.bits, raced=METHODS)
        return {
            name: method
            for name, method in methods.items()
            if not method.takes or method.takes(self._rows, self._dtype)
        }

    def _time(
        self, names: list[str], part: Shape, tune: bool
    ) -> tuple[dict[str, float], list[str]]:
        """The best seconds of each method that is right, and what TunableOp found."""
        x = torch.randn(part.count, part.m, part.k, device=self._device).to(self._dtype)
        bias = None if self._bias is None else self._bias[: part.n]
        calls: dict[str, Callable[[], Any]] = {}
        tuned = []
        for name in names:
            call = partial(_multiply_next, self._methods[name], x, self._weights(name, part), bias)
            if tune:
                with tunable.tuning(self._device) as found:
                    output = call()
                tuned += found
            else:
                output = call()
            if self._is_right(output, x, bias):
                calls[name] = call
            else:
                warn(f"the {name} method computes {part.name} wrongly here, and is left out")
                del self._methods[name]
        if not calls:
            raise UserError(f"no method computes {part.name} rightly here. Try another dtype.")
        burst, timed = 1, dict(calls)  # a graph does not keep its weights alive, but `calls` does
        if self._device.type == "cuda" and part.graphed and part.m <= _MOST_GRAPHED_ROWS:
            # Decoding replays a graph. Timed eagerly, the method with the least Python would win.
            burst = max(self._copies, _FEWEST_GRAPHED_CALLS)
            for name, each in calls.items():
                timed[name], _ = record(partial(_repeated, each, burst), self._device)
        best = dict.fromkeys(calls, math.inf)
        # They take turns, so that a busy spell does not decide.
        for _, name in itertools.product(range(_ROUNDS if len(calls) > 1 else 1), calls):
            seconds = seconds_per_call(timed[name], x.device, _ROUND_SECONDS) / burst
            best[name] = min(best[name], seconds)
        return best, tuned

    def _weights(self, name: str, part: Shape) -> Iterator[Any]:
        """The prepared weight, without end. Of a whole one, always the copy unused for longest."""
        prepare = self._methods[name].prepare
        if part.n < self._shape.n:
            return itertools.repeat(prepare(self._weight(part)))
        if name not in self._whole_weights:
            weight = self._weight(part)
            spares = [prepare(_copy_of(weight)) for _ in range(self._copies - 1)]
            self._whole_weights[name] = itertools.cycle([*spares, prepare(weight)])
        return self._whole_weights[name]

    def _weight(self, part: Shape) -> Tensor | Quantized:
        rows, which = self._rows, torch.arange(part.n, device=self._device) % _DISTINCT_ROWS
        if isinstance(rows, Quantized):
            values, scales = rows.values.index_select(0, which), rows.scales.index_select(0, which)
            return Quantized(values, scales, rows.bits)
        weight = rows.index_select(0, which)
        return weight.repeat(part.count, 1, 1) if part.batched else weight

    def _is_right(self, output: Tensor, x: Tensor, bias: Tensor | None) -> bool:
        """Hold entries from all over the output against the CPU's, in double precision."""
        rows = torch.arange(0, x.size(1), math.ceil(x.size(1) / _CHECKED_ROWS))
        columns = torch.arange(0, output.size(2), math.ceil(output.size(2) / _CHECKED_OUTPUTS))
        expected = (x[-1, rows].cpu().double() @ self._exact_rows.T)[:, columns % _DISTINCT_ROWS]
        if bias is not None:
            expected += bias[columns].cpu()
        found = output[-1, rows][:, columns].cpu().double()
        return torch.allclose(found, expected, atol=_TOLERANCE[x.dtype])


def _copy_of(weight: Tensor | Quantized) -> Tensor | Quantized:
    if isinstance(weight, Quantized):
        return Quantized(weight.values.clone(), weight.scales.clone(), weight.bits)
    return weight.clone()


def _repeated(call: Callable[[], Tensor], times: int) -> Tensor:
    for _ in range(times - 1):
        call()
    return call()


def _multiply_next(
    method: Method[Any, Any], x: Tensor, weights: Iterator[Any], bias: Tensor | None
) -> Tensor:
    return method.multiply(x, next(weights), bias)
