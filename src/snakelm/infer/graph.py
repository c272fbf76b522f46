"""Decoding steps that are recorded once and replayed: as a CUDA or HIP graph, or a CPU's tape."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.infer.cache import KVCache
from snakelm.kernels.native.tape import Tape

WINDOW = 256  # slots of the cache. A step is recorded again when the sequences outgrow theirs
FEWEST_STEPS = 8  # that repay a recording


class RecordedStep:
    """Stands in for `step`, whose other inputs the cache changes in place.

    Each call overwrites the result of the one before.
    """

    _input: Tensor
    _output: Tensor
    _replay: Callable[[], None]

    def __init__(self, step: Callable[[Tensor], Tensor], cache: KVCache) -> None:
        self._step, self._cache, self._slots = step, cache, 0

    def __call__(self, x: Tensor) -> Tensor:
        if self._slots == self._cache.shown:
            self._input.copy_(x)
            self._replay()
        else:
            self._slots, self._input = self._cache.shown, x.clone()
            self._replay, self._output = _record(partial(self._step, self._input), x.device)
        return self._output


def _record(
    function: Callable[[], Tensor], device: torch.device
) -> tuple[Callable[[], None], Tensor]:
    """Run it, perhaps twice. Returns what runs it again, and the tensor that gets its result."""
    if device.type == "cpu":
        tape = Tape()
        return tape.replay, tape.record(function)
    # Libraries set themselves up for a stream at their first call on it, which a graph cannot hold.
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        function()
    # In the default mode, a query by NCCL's watchdog thread would spoil the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = function()
    graph.replay()
    return graph.replay, output


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since the BLAS library keeps a workspace for each."""
    return torch.cuda.Stream(device)


@torch.inference_mode()
def probe_graph(device: torch.device, dtype: torch.dtype, group: dist.ProcessGroup | None) -> bool:
    """Whether a recorded product, and a sum over `group`, follow their input on all its ranks."""
    x = torch.ones(16, 16, device=device, dtype=dtype)

    def works(ranks: dist.ProcessGroup | None) -> bool:
        def step() -> Tensor:
            product = x @ x
            if ranks is not None:
                dist.all_reduce(product, group=ranks)
            return product

        try:
            x.fill_(1)
            replay, output = _record(step, device)
            x.fill_(2)
            replay()
            is_right = bool((output == 64 * (ranks.size() if ranks else 1)).all())
        except RuntimeError:
            is_right = False
        verdict = torch.tensor(int(is_right), device=device)
        if group is not None:
            dist.all_reduce(verdict, dist.ReduceOp.MIN, group)
        return bool(verdict)

    return works(None) and (group is None or works(group))
