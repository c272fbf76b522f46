"""gemv.cu: a few rows by an [out, in] weight of 16, 8 or 4 bits, with sums in fp32."""

import ctypes
import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from snakelm.core.console import say
from snakelm.kernels.gpu import driver

SOURCE = Path(__file__).with_suffix(".cu")
DTYPES = (torch.float16, torch.bfloat16)
# By bits. Beyond these, the BLAS library should win, even if the weight must be expanded first.
MOST_ROWS = {16: 8, 8: 16, 4: 16}

_CHUNK_BYTES = 16
_BLOCK_ROWS, _BLOCK_OUTPUTS = (1, 2, 4), 8
_FEWEST_THREADS, _MOST_THREADS = 64, 256  # of a block
_MOST_BLOCKS = 2**16 - 1  # along a grid's second axis
_BUSY_THREADS = 2**16  # they have 8 MiB on the way, which is more than any memory's latency needs


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weight", "scales", "bias", "out")),
        *((name, ctypes.c_uint) for name in ("rows", "outputs", "chunks", "groups")),
    )


def takes(dtype: torch.dtype, width: int, bits: int = 16, groups: int = 1) -> bool:
    """Whether each group of a row is whole chunks."""
    return dtype in DTYPES and width * bits % (8 * _CHUNK_BYTES * groups) == 0


def supports(x: Tensor, weight: Tensor, scales: Tensor | None = None, bits: int = 16) -> bool:
    """With `scales`, [out, groups], the weight is of integers, and at 4 bits has two to a byte."""
    width = x.size(-1)
    return (
        0 < x.numel() <= MOST_ROWS[bits] * width
        and 0 < len(weight) <= _MOST_BLOCKS * _BLOCK_OUTPUTS
        and takes(x.dtype, width, bits, 1 if scales is None else scales.size(1))
        and weight.dtype == (x.dtype if scales is None else torch.int8)
        and weight.nbytes * 8 == len(weight) * width * bits
        and weight.is_contiguous()
        and weight.data_ptr() % _CHUNK_BYTES == 0
        and (scales is None or scales.is_contiguous())
        and _module_for(x, scales, bits) is not None
    )


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None, bits: int = 16
) -> Tensor:
    module, outputs, rows = _module_for(x, scales, bits), len(weight), x.numel() // x.size(-1)
    assert module
    if not x.is_contiguous() or x.data_ptr() % _CHUNK_BYTES:
        x = x.clone(memory_format=torch.contiguous_format)
    bias = None if bias is None else bias.to(x.dtype).expand(outputs).contiguous()
    out = x.new_empty((*x.shape[:-1], outputs))
    addresses = (None if t is None else t.data_ptr() for t in (x, weight, scales, bias, out))
    chunks = x.size(-1) * bits // (8 * _CHUNK_BYTES)
    problem = _Problem(*addresses, rows, outputs, chunks, 1 if scales is None else scales.size(1))

    block_rows = next((each for each in _BLOCK_ROWS if each >= rows), _BLOCK_ROWS[-1])
    blocks = math.ceil(rows / block_rows), math.ceil(outputs / _BLOCK_OUTPUTS)
    threads = block_threads(outputs, chunks)
    shared_bytes = block_rows * threads * _BLOCK_OUTPUTS * torch.float32.itemsize
    module.launch(f"multiply_{block_rows}", blocks, threads, shared_bytes, problem)
    return out


def block_threads(outputs: int, chunks: int) -> int:
    """Few, so that each has much to add before they meet, unless that leaves the memory idle.

    It decides the order of the sums, so it must not depend on the input's rows or on the device.
    """
    wanted = min(_MOST_THREADS, chunks, _BUSY_THREADS * _BLOCK_OUTPUTS // outputs)
    return max(_FEWEST_THREADS, 1 << (wanted - 1).bit_length())


def macros(dtype: torch.dtype, bits: int, scale_dtype: torch.dtype | None) -> dict[str, int]:
    return {
        "BF16": dtype == torch.bfloat16,
        "BITS": bits,
        "HALF_SCALES": scale_dtype == torch.float16,
        "OUTPUTS": _BLOCK_OUTPUTS,
        "MOST_THREADS": _MOST_THREADS,
    }


@cache
def module_of(
    device: torch.device, dtype: torch.dtype, bits: int, scale_dtype: torch.dtype | None
) -> driver.Module | None:
    """The first call compiles it, or says why it cannot. That one must not be in a capture."""
    toolkit = driver.toolkit_of(device)
    if toolkit is None or scale_dtype not in (None, torch.float16, torch.float32):
        return None
    found = driver.load_module(toolkit, SOURCE, macros(dtype, bits, scale_dtype))
    if isinstance(found, str):
        say(f"The {bits}-bit kernels for a few rows are off, so decoding may be slower: {found}.")
        return None
    return found


def _module_for(x: Tensor, scales: Tensor | None, bits: int) -> driver.Module | None:
    return module_of(x.device, x.dtype, bits, None if scales is None else scales.dtype)
