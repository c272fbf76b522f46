"""Timing each kind of operation in a training step, at one fixed size that is no model's."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, pairwise
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from snakelm.config import Precision
from snakelm.hardware.cores import usable_cores
from snakelm.hardware.device import DTYPES, seconds_per_call
from snakelm.hardware.diagnosis import TIMED_HEAD_SIZE, Kernel, KernelRates, Passes
from snakelm.kernels.attention import AttentionKind
from snakelm.kernels.elementwise import gelu_tanh, swiglu
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.matmul import linear
from snakelm.kernels.native import attention as native
from snakelm.models.layers import FusedRMSNorm

_SHAPE = {"cpu": (2048, 512), "cuda": (8192, 4096)}  # of an activation
_LENGTH = 256
# A CPU's rate differs by a third between shapes, and a square of 512 is among its best.
_CPU_MATMULS = (
    (704, 352, 1056),
    (448, 1408, 352),
    (896, 416, 416),
    (352, 416, 1664),
    (640, 896, 288),
)
_LONGEST_MATMUL_SECONDS = 0.01  # emulated 16-bit matmuls get fewer rows
_SMALL_MATMUL = 256, 128, 128  # the least that takes the same way as a large one
_CHAIN = 50
_ROUNDS = 7
_WINDOW_SECONDS = 0.004
_Included = tuple[tuple[Kernel, float], ...]
_ONE_CALL: _Included = (("cold_call", 1),)
_ONE_C_CALL: _Included = (("native_call", 1),)

_Timing = tuple["_Trial", int, float]  # with the direction, and the seconds


class _Trial(NamedTuple):
    kernel: Kernel
    units: float
    function: Callable[..., Tensor | None]
    inputs: list[Tensor]
    gradient: Tensor | None  # of the output, if there is a backward pass
    includes: _Included = ()  # so many units that a plan counts separately


def measure_kernels(
    device: torch.device, precision: Precision, attention: AttentionKind, gemm_flops: float
) -> KernelRates:
    """Usual times, and not the best. `gemm_flops` is a rough rate, to size the matmuls by."""
    is_cpu, rates = device.type == "cpu", defaultdict[tuple[Kernel, int], list[float]](list)
    with torch.enable_grad():
        trials = list(_trials(device, DTYPES[precision], attention, gemm_flops))
        one_round = _as_in_a_step if is_cpu else partial(_back_to_back, device)
        list(one_round(trials))  # memory is touched for the first time
        for _ in range(_ROUNDS):  # they take turns, so that a busy spell does not decide
            for trial, direction, taken in one_round(trials):
                rates[trial.kernel, direction].append(taken / trial.units)
    seconds = {
        trial.kernel: Passes(*(usual(rates[trial.kernel, direction]) for direction in range(2)))
        for trial in trials
    }
    if not is_cpu:
        return KernelRates(precision=precision, seconds=seconds)
    return KernelRates(
        precision=precision, seconds=_net_rates(trials, seconds), cores=usable_cores()
    )


def _net_rates(trials: list[_Trial], gross: dict[Kernel, Passes]) -> dict[Kernel, Passes]:
    """In two passes, since the large matmuls' rate and the small one's depend on each other."""
    net = dict(gross)
    for kernel in [*gross, *gross]:
        own = [trial for trial in trials if trial.kernel == kernel]
        net[kernel] = Passes(*(_net_rate(own, gross[kernel][d], net, d) for d in range(2)))
    return net


def _net_rate(
    trials: list[_Trial], gross: float, rates: dict[Kernel, Passes], direction: int
) -> float:
    """A CPU makes the call, reads the operands and computes one after the other."""
    others = sum(
        units / trial.units * (rates[kernel][direction] or 2 * rates[kernel].forward)
        for trial in trials
        for kernel, units in trial.includes
    )
    return max(gross - others / len(trials), gross / 4)


def usual(seconds: Sequence[float]) -> float:
    """A step adds up many, and so meets the slow ones too. The slowest may be a rare stall."""
    return fmean(sorted(seconds)[:-1] or [0.0])


def _back_to_back(device: torch.device, trials: list[_Trial]) -> Iterator[_Timing]:
    for trial in trials:
        forward = partial(trial.function, *trial.inputs)
        yield trial, 0, seconds_per_call(forward, device, _WINDOW_SECONDS)
        if trial.gradient is not None and (output := forward()) is not None:
            backward = partial(
                torch.autograd.grad, output, trial.inputs, trial.gradient, retain_graph=True
            )
            yield trial, 1, seconds_per_call(backward, device, _WINDOW_SECONDS)


def _as_in_a_step(trials: list[_Trial]) -> Iterator[_Timing]:
    """Each runs once, and then one backward pass goes through them all.

    Repeated by itself, an operation would find its data and its code in a CPU's caches.
    """
    learning, marks = [], list[tuple[_Trial, float]]()
    for trial in trials:
        started = time.perf_counter()
        output = trial.function(*trial.inputs)
        yield trial, 0, time.perf_counter() - started
        if output is not None and output.grad_fn:
            output.grad_fn.register_prehook(
                lambda _, own=trial: marks.append((own, time.perf_counter()))
            )
            learning.append((output, trial))
    torch.autograd.grad(  # it takes the latest operations first
        [output for output, _ in learning],
        [each for _, trial in learning for each in trial.inputs],
        [trial.gradient for _, trial in learning],
    )
    for (trial, started), (_, ended) in pairwise(marks):
        yield trial, 1, ended - started


def _trials(
    device: torch.device, dtype: torch.dtype, attention: AttentionKind, gemm_flops: float
) -> Iterator[_Trial]:
    rows, width = _SHAPE[device.type]
    x = torch.randn(rows, width, device=device).to(dtype)
    gain, affordable = x[0], gemm_flops * _LONGEST_MATMUL_SECONDS
    masked, size = torch.ones(_LENGTH, width, dtype=torch.bool, device=device).triu(1), x.numel()
    by_element: dict[Kernel, tuple] = {
        "layer_norm": (lambda x, *own: F.layer_norm(x, [width], *own), x, gain, gain),
        "rms_norm": (lambda x, gain: F.rms_norm(x, [width], gain), x, gain),
        "gelu": (F.gelu, x),
        "gelu_tanh": (gelu_tanh, x),
        "softmax": (lambda x: x.softmax(-1, dtype=torch.float32).to(dtype), x),
        "mask": (lambda x: x.masked_fill(masked, 0), x.view(-1, *masked.shape)),
        "dropout": (partial(F.dropout, p=0.1), x),
    }
    others = [
        _Trial("stream", 3 * x.nbytes, _add_into, [x.clone() for _ in range(3)], None, _ONE_CALL),
        _Trial("adamw", size, _update, [x.float().abs() for _ in range(4)], None, _ONE_C_CALL),
        *(
            _both_ways(kernel, size, *each)._replace(
                includes=_ONE_C_CALL if kernel == "gelu_tanh" else _ONE_CALL
            )
            for kernel, each in by_element.items()
        ),
    ]
    if attention == "fused":
        each = 4 * _LENGTH**2 * TIMED_HEAD_SIZE
        heads = x.view(1, -1, _LENGTH, TIMED_HEAD_SIZE)[:, : 2 * math.ceil(affordable / (8 * each))]
        attending = _both_ways("attention", each * heads.size(1), _attend_to_all, *[heads] * 3)
        others.append(attending._replace(includes=_ONE_C_CALL))

    # The end of the first one's backward pass is not marked.
    yield from (_both_ways("call", _CHAIN, _chain, gain[:8], gain[:8]) for _ in range(2))
    small, norm = x[:4, :16].view(2, 2, 16), FusedRMSNorm(16, 1e-5, device=device, dtype=dtype)
    shapes = cycle(_CPU_MATMULS if device.type == "cpu" else [(rows, width, width)])
    for place, trial in enumerate(others):
        if place % 2 == 0:  # most of a step is matmuls
            m, k, n = next(shapes)
            yield _matmul("product", x, min(m, math.ceil(affordable / (2 * k * n))), k, n)
        yield trial
        if device.type == "cpu":
            yield _both_ways("native_call", 1, norm if place % 2 else swiglu, small)
            yield _both_ways("cold_call", 1, _add_by_rows, small, small)
            yield _matmul("matmul_call", x, *_SMALL_MATMUL)


def _matmul(kernel: Kernel, noise: Tensor, m: int, k: int, n: int) -> _Trial:
    """Its time is that of a call, of its FLOPs and of its bytes."""
    x, weight = (noise.view(-1)[: rows * k].view(rows, k) for rows in (m, n))
    parts: dict[Kernel, float] = {
        "matmul_call": 1,
        "product": 2 * m * k * n,
        "stream": x.itemsize * (m * k + k * n + m * n),
    }
    units = parts.pop(kernel)
    return _both_ways(kernel, units, linear, x, weight)._replace(includes=tuple(parts.items()))


def _both_ways(
    kernel: Kernel, units: float, function: Callable[..., Tensor], *values: Tensor
) -> _Trial:
    inputs = [value.clone().requires_grad_() for value in values]
    return _Trial(kernel, units, function, inputs, function(*inputs).detach().clone())


def _add_into(x: Tensor, y: Tensor, out: Tensor) -> None:
    """A step keeps its results, so it seldom writes to memory that is still in a cache."""
    torch.add(x, y, out=out)


def _add_by_rows(x: Tensor, y: Tensor) -> Tensor:
    return (x.flatten(0, 1) + y.flatten(0, 1)).view_as(x)


def _attend_to_all(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if native.supports(query):
        return native.attend(query, key, value, AttentionMask(), TIMED_HEAD_SIZE**-0.5, 0.0)
    return F.scaled_dot_product_attention(query, key, value)


def _chain(x: Tensor, factor: Tensor) -> Tensor:
    for _ in range(_CHAIN):
        x = x * factor
    return x


def _update(values: Tensor, gradient: Tensor, first: Tensor, second: Tensor) -> None:
    """As the trainer's optimiser does it."""
    torch.linalg.vector_norm(gradient, dim=-1)
    one = torch.ones((), device=values.device)
    adamw(
        [values],
        [gradient],
        [first],
        [second],
        [],
        [one.clone()],
        fused=True,
        grad_scale=one,
        lr=1e-4,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        weight_decay=0.01,
        amsgrad=False,
        maximize=False,
    )
