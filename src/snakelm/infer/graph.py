"""Decoding steps as a CUDA or HIP graph, or its CPU counterpart: captured once, and replayed."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.core.console import warn
from snakelm.kernels.native.graph import CpuGraph

FEWEST_STEPS = 8  # that repay a capture

_failed_devices: set[torch.device] = set()  # their side stream may be stuck, and is not used again


class GraphedStep:
    """Stands in for `step`, on inputs of fixed shapes.

    Each call overwrites the last result, and those of the other steps in its memory `pool`.
    """

    _output: Tensor
    _replay: Callable[[], object]

    def __init__(self, step: Callable[..., Tensor], pool: Any) -> None:
        self._step, self._pool = step, pool
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self._inputs:
            for own, new in zip(self._inputs, inputs, strict=True):
                own.copy_(new)
            self._replay()
        else:
            self._inputs = [each.clone() for each in inputs]
            step = partial(self._step, *self._inputs)
            self._replay, self._output = record(step, inputs[0].device, self._pool)
        return self._output


def memory_pool(device: torch.device) -> Any:
    """For graphs that never run at the same time."""
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


def record(
    function: Callable[[], Tensor], device: torch.device, pool: Any = None
) -> tuple[Callable[[], object], Tensor]:
    """Run it, perhaps twice. Returns what runs it again, and the tensor that gets its result.

    Where a capture fails, that is an eager call. It runs as often, since other ranks count on it.
    """
    if device.type == "cpu":
        on_cpu = CpuGraph()
        return on_cpu.replay, on_cpu.record(function)
    if device in _failed_devices:
        function()
    elif captured := _capture(function, device, pool or memory_pool(device)):
        graph, output = captured
        graph.replay()
        return graph.replay, output
    output = function()
    return lambda: output.copy_(function()), output


def _capture(
    function: Callable[[], Tensor], device: torch.device, pool: Any
) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
    """Run it once, and capture it.

    If ending a capture raises an error, PyTorch stays on its stream. Its default generator and its
    allocator may also go on as if capturing: one then refuses to draw, and the other to free.
    """
    stream, generator = _side_stream(device), torch.cuda.default_generators[device.index]
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        function()  # libraries set themselves up at their first call on a stream, outside a graph
        graph, before = torch.cuda.CUDAGraph(), generator.clone_state()
        try:
            # In the default mode, a query by NCCL's watchdog thread would spoil the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = function()
            return graph, output
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
    _failed_devices.add(device)
    generator.graphsafe_set_state(before)
    with suppress(AttributeError, RuntimeError):  # the name is private, and it may have been done
        torch._C._cuda_endAllocateToPool(device.index, pool)
    warn(f"decoding runs eagerly, since a graph capture failed: {cause}")
    return None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since the BLAS library keeps a workspace for each."""
    return torch.cuda.Stream(device)


@torch.inference_mode()
def probe_graph(device: torch.device, dtype: torch.dtype, group: dist.ProcessGroup | None) -> bool:
    """Whether a captured matmul, and a sum over `group`, follow their input on all its ranks."""
    x = torch.ones(16, 16, device=device, dtype=dtype)

    def works(ranks: dist.ProcessGroup | None) -> bool:
        def step() -> Tensor:
            result = x @ x
            if ranks is not None:
                dist.all_reduce(result, group=ranks)
            return result

        try:
            x.fill_(1)
            replay, output = record(step, device)
            x.fill_(2)
            replay()
            is_right = bool((output == 64 * (ranks.size() if ranks else 1)).all())
        except RuntimeError:
            is_right = False
        verdict = torch.tensor(int(is_right and device not in _failed_devices), device=device)
        if group is not None:
            dist.all_reduce(verdict, dist.ReduceOp.MIN, group)
        return bool(verdict)

    return works(None) and (group is None or works(group))
