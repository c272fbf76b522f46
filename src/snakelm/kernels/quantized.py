"""Symmetric weight-only quantisation to 8 or 4 bits: the numbers, apart from how they are used."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snakelm.kernels import BITS as BITS
from snakelm.kernels import GROUP_SIZES, SMALLEST_GROUP

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Quantized:
    """An [out, in] weight as integers, with a scale for each group of consecutive columns."""

    values: Tensor  # int8 [rows, columns], one value to a byte even at 4 bits
    scales: Tensor  # [rows, groups]
    bits: int

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        weight = torch.empty_like(self.values, dtype=dtype, memory_format=torch.contiguous_format)
        for rows in _row_blocks(weight):
            grouped = self.values[rows].unflatten(1, (-1, self.group_size))
            weight[rows] = (grouped * self.scales[rows, :, None].float()).flatten(1)
        return weight

    def columns(self, start: int, stop: int) -> "Quantized":
        """The same numbers for a range of columns. A cut inside a group makes all groups finer."""
        size = math.gcd(self.group_size, start, stop)
        groups = torch.arange(start, stop, size, device=self.scales.device) // self.group_size
        return Quantized(self.values[:, start:stop], self.scales[:, groups], self.bits)


def default_groups(columns: int, bits: int) -> int:
    """Groups of a fixed size, so that shards of whole groups quantise as the whole weight does."""
    size = math.gcd(columns, GROUP_SIZES[bits])
    return columns // size if size >= SMALLEST_GROUP else 1


def quantize(weight: Tensor, bits: int, groups: int = 1) -> Quantized:
    """Scale each group so that its largest magnitude is 127, or 7, and round halves to even.

    For an fp16 weight the scales are fp16 and so is the division, which gives SAT's integers
    exactly, except where SAT divides by zero or overflows. Other weights get fp32 scales.
    """
    largest = 2 ** (bits - 1) - 1
    dtype = torch.float16 if weight.dtype == torch.float16 else torch.float32
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty((weight.shape[0], groups), dtype=dtype)
    for rows in _row_blocks(weight):
        grouped = weight[rows].detach().to(dtype).unflatten(1, (groups, -1))
        scale = grouped.abs().amax(dim=2, keepdim=True) / largest
        quotient = grouped / scale.masked_fill(scale == 0, 1)
        # A subnormal scale is so coarse that the quotient can leave the integers' range.
        values[rows] = quotient.round_().clamp_(-largest - 1, largest).flatten(1)
        scales[rows] = scale.squeeze(2)
    return Quantized(values, scales, bits)


def pack_int4(values: Tensor) -> Tensor:
    """int8 [..., columns] to [..., columns / 2]. As in SAT, an even column is the high nibble."""
    return (values[..., 0::2] << 4).bitwise_or_(values[..., 1::2] & 0x0F)


def unpack_int4(packed: Tensor) -> Tensor:
    # Shifting a signed byte to the right extends the nibble's sign.
    return torch.stack((packed >> 4, (packed << 4) >> 4), dim=-1).flatten(-2)


def _row_blocks(weight: Tensor) -> list[slice]:
    step = max(1, _BLOCK_ELEMENTS // weight.shape[1])
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]
