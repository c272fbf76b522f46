"""Multiplying by a quantised weight without ever expanding more than a block of it.

The reference for each way is `F.linear(x, weight.dequantize(x.dtype), bias)`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels import CPU_EXPANDED, EXPANDED
from snakelm.kernels.matmul import linear
from snakelm.kernels.quantized import Quantized, pack_int4, unpack_int4

_TILE = 128  # a block has a multiple of this many outputs


@dataclass(frozen=True)
class Packed:
    """A quantised weight as a method holds it."""

    values: Tensor
    scales: Tensor
    bits: int
    outputs: int


def multiply_in_blocks(
    x: Tensor, outputs: int, rows_of: Callable[[slice, torch.dtype], Tensor], bias: Tensor | None
) -> Tensor:
    """`rows_of` gives rows of the weight in the dtype that this device multiplies well."""
    on_cpu = x.device.type == "cpu"  # most CPUs only emulate 16-bit matmuls
    wide = x.float() if on_cpu else x
    step = max(1, (CPU_EXPANDED if on_cpu else EXPANDED) // (_TILE * x.size(-1))) * _TILE
    result = x.new_empty((*x.shape[:-1], outputs))
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        offset = None if bias is None else bias[rows].to(wide.dtype)
        result[..., rows] = linear(wide, rows_of(rows, wide.dtype), offset)
    return result


def pack_rows(weight: Quantized) -> Packed:
    """[out, in], two columns to a byte at 4 bits."""
    values = weight.values
    if weight.bits == 4:
        values = pack_int4(F.pad(values, (0, 1)) if values.size(1) % 2 else values)
    return Packed(values.contiguous(), weight.scales.contiguous(), weight.bits, len(values))


def multiply_by_expanding(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    def rows_of(rows: slice, dtype: torch.dtype) -> Tensor:
        values, scales = weight.values[rows], weight.scales[rows, :, None]
        if weight.bits == 4:
            values = unpack_int4(values)[:, : x.size(-1)]
        grouped = values.unflatten(1, (scales.size(1), -1))
        if x.device.type == "cpu":
            return grouped.to(dtype).mul_(scales).flatten(1)
        scales = scales.float() if dtype != scales.dtype else scales  # so as to round once
        return torch.mul(grouped, scales, out=x.new_empty(grouped.shape)).flatten(1)  # one pass

    return multiply_in_blocks(x, weight.outputs, rows_of, bias)
