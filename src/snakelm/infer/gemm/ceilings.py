"""The most that a device was seen to do: GEMM FLOP/s, and bytes read a second.

Run as a program with FOLDER and PRECISION, it times this CPU briefly and keeps the ceiling.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import cast

import torch

from snakelm.config import Precision
from snakelm.hardware.best_ceilings import Ceiling, keep_best
from snakelm.hardware.cores import usable_cores
from snakelm.hardware.device import DTYPES, device_name, seconds_per_call
from snakelm.kernels.linear import Method, available_methods
from snakelm.kernels.matmul import linear
from snakelm.kernels.native.gemm import is_amd

_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LONGEST_GEMM_SECONDS = 0.3
_SURVEY_SECONDS = 0.03
_SUSTAINED_SECONDS = 0.25
_REPEATS = 4
_BANDWIDTH_BYTES = 2**29  # well beyond any last-level cache


def measure_gemm_ceiling(device: torch.device, precision: Precision, patience: float = 1) -> float:
    """FLOP/s of the best method at its best size, on the whole device.

    With less `patience`, it stops at smaller sizes and times shorter windows.
    """
    with _all_cores(), _allow_tf32(precision == "tf32"):
        dtype = DTYPES[precision]
        methods = list(available_methods(device, dtype).values())
        if dtype != torch.float32:  # these multiply 16-bit numbers in fp32, and give its ceiling
            methods = [method for method in methods if not (method.widens or method.native)]
        elif device.type == "cpu" and is_amd():  # training has a kernel of its own there
            methods.append(Method(torch.Tensor.contiguous, linear))
        operands = cache(partial(_square_operands, device, dtype))
        trials = [each for way in methods for each in _survey(way, operands, device, patience)]
        _, size, method = max(trials, key=lambda trial: trial[0])
        gemm = _square_gemm(method, operands(size))
        return 2 * size**3 / _sustained_seconds(gemm, device, patience)


def measure_bandwidth(device: torch.device) -> float:
    """Bytes read a second. Decoding reads every weight for each token, and writes next to none."""
    with _all_cores():
        matrix = torch.ones(_BANDWIDTH_BYTES // (4 * 4096), 4096, device=device)
        default = next(iter(available_methods(device, matrix.dtype).values()))
        readers = [
            partial(torch.sum, matrix),
            partial(torch.mv, matrix, matrix[0]),
            partial(default.multiply, matrix[:1], default.prepare(matrix), None),
        ]
        reader = min(readers, key=lambda read: seconds_per_call(read, device, 0.1))
        return matrix.nbytes / _sustained_seconds(reader, device)


def ceiling_threads(device: torch.device) -> int | None:
    """Those that a CPU's ceilings are measured with. An accelerator's do not depend on them."""
    return usable_cores() if device.type == "cpu" else None


def _survey(
    method: Method, operands: Callable[[int], torch.Tensor], device: torch.device, patience: float
) -> Iterator[tuple[float, int, Method]]:
    """FLOP/s at growing sizes. Time sets the last: emulated 16-bit can be 100 times slower."""
    for size in _SIZES:
        seconds = seconds_per_call(_square_gemm(method, operands(size)), device, _SURVEY_SECONDS)
        yield 2 * size**3 / seconds, size, method
        if 8 * seconds > patience * _LONGEST_GEMM_SECONDS:
            return


def _square_operands(device: torch.device, dtype: torch.dtype, size: int) -> torch.Tensor:
    """Random values: zeros draw less power, and would let an accelerator clock higher."""
    return torch.randn(2, size, size, device=device).to(dtype)


def _square_gemm(method: Method, operands: torch.Tensor) -> Callable[[], object]:
    x, weight = operands
    gemm = partial(method.multiply, x, method.prepare(weight), None)
    gemm()  # the first call chooses or generates a kernel
    return gemm


def _sustained_seconds(
    call: Callable[[], object], device: torch.device, patience: float = 1
) -> float:
    """Other processes can only slow a window down, so the best one is nearest the truth."""
    window, repeats = patience * _SUSTAINED_SECONDS, round(_REPEATS / patience)
    return min(seconds_per_call(call, device, window) for _ in range(repeats))


@contextmanager
def _all_cores() -> Iterator[None]:
    """Whatever OMP_NUM_THREADS says: MFU shares this ceiling out among all of a host's ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _allow_tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _keep_first_ceiling(folder: Path, precision: Precision) -> None:
    device = torch.device("cpu")
    measured = Ceiling(
        device_name=device_name(device),
        threads=ceiling_threads(device),
        kind=precision,
        per_second=measure_gemm_ceiling(device, precision, patience=0.3),
    )
    keep_best(folder, measured)


if __name__ == "__main__":
    _keep_first_ceiling(Path(sys.argv[1]), cast(Precision, sys.argv[2]))
    os._exit(0)  # or Python spends a second on PyTorch's objects
