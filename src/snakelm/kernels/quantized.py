"""Symmetric weight-only quantisation to 8 or 4 bits: the numbers, apart from how they are used."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels import BITS as BITS
from snakelm.kernels import GROUP_SIZES, SMALLEST_GROUP

_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 1 << 18, 1 << 22  # a CPU's stay in its cache
# How many steps from zero a group's largest magnitude is tried at, for 4 bits.
_REACHES = (7, 7.5, 8, 8.5, 9)


@dataclass(frozen=True)
class Quantized:
    """An [out, in] weight as integers, with a scale for each group of consecutive columns."""

    values: Tensor  # int8 [rows, columns], one value to a byte even at 4 bits
    scales: Tensor  # [rows, groups], of either sign
    bits: int

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        weight = torch.empty_like(self.values, dtype=dtype, memory_format=torch.contiguous_format)
        for rows in row_blocks(weight):
            grouped = self.values[rows].unflatten(1, (-1, self.group_size))
            weight[rows] = (grouped * self.scales[rows, :, None].float()).flatten(1)
        return weight

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """As `F.embedding`."""
        grouped = F.embedding(ids, self.values).unflatten(-1, (-1, self.group_size))
        return (grouped * F.embedding(ids, self.scales)[..., None].float()).flatten(-2).to(dtype)

    def columns(self, start: int, stop: int) -> "Quantized":
        """The same numbers for a range of columns. A cut inside a group makes all groups finer."""
        size = math.gcd(self.group_size, start, stop)
        groups = torch.arange(start, stop, size, device=self.scales.device) // self.group_size
        return Quantized(self.values[:, start:stop], self.scales[:, groups], self.bits)


def default_groups(columns: int, bits: int) -> int:
    """Groups of a fixed size, so that shards of whole groups quantise as the whole weight does."""
    size = math.gcd(columns, GROUP_SIZES[bits])
    return columns // size if size >= SMALLEST_GROUP else 1


def quantize(
    weight: Tensor, bits: int, groups: int = 1, importance: Tensor | None = None
) -> Quantized:
    """With fp16 scales, whose sign puts a group's largest magnitude on the side of -128 or -8.

    At 4 bits, a few scales are tried. `importance` weights each column's squared error.
    """
    lowest = -(2 ** (bits - 1))
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty((weight.shape[0], groups), dtype=torch.float16)
    if importance is not None:
        importance = importance.to(weight.device).view(groups, -1)
        importance = (importance / importance.amax(1, keepdim=True)).nan_to_num(1).clamp(min=1e-6)
    for rows in row_blocks(weight):
        grouped = weight[rows].detach().float().unflatten(1, (groups, -1)).contiguous()
        least, most = grouped.amin(2, keepdim=True), grouped.amax(2, keepdim=True)
        extreme = torch.where(most > -least, -most, -least)
        steps = _best_steps(grouped / _nonzero(extreme), importance) if bits == 4 else -lowest
        scale = (extreme / steps).half()
        values[rows] = (grouped / _nonzero(scale)).round_().clamp_(lowest, -lowest - 1).flatten(1)
        scales[rows] = scale.squeeze(2)
    return Quantized(values, scales, bits)


def _best_steps(grouped: Tensor, importance: Tensor | None) -> Tensor:
    """For groups whose extreme is -1. Each way of rounding gets its scale by least squares."""
    # Large weights tend to meet large activations, so clipping them costs more than it seems to.
    weights = grouped.square()
    weights = weights.add_(weights.mean(2, keepdim=True)).sqrt_()
    if importance is not None:
        weights *= importance
    best = torch.zeros_like(grouped[..., :1])
    steps = best + 8
    for reach in _REACHES:
        rounded = (grouped * reach).round_().clamp_(-8, 7)
        weighted = rounded * weights
        square = rounded.mul_(weighted).sum(2, keepdim=True)
        product = weighted.mul_(grouped).sum(2, keepdim=True)
        explained = product.square() / square  # NaN in a group of zeros, which then keeps its 8
        steps = torch.where(explained > best, square / product, steps)
        best = torch.maximum(best, explained)
    return steps


def quantize_like_sat(weight: Tensor, bits: int) -> Quantized:
    """Scale each row so that its largest magnitude is 127, or 7, and round halves to even.

    For an fp16 weight the scales are fp16 and so is the division, which gives SAT's integers
    exactly, except where SAT divides by zero or overflows. Other weights get fp32 scales.
    """
    largest = 2 ** (bits - 1) - 1
    dtype = torch.float16 if weight.dtype == torch.float16 else torch.float32
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty((weight.shape[0], 1), dtype=dtype)
    for rows in row_blocks(weight):
        block = weight[rows].detach().to(dtype)
        scales[rows] = block.abs().amax(dim=1, keepdim=True) / largest
        # A subnormal scale is so coarse that the quotient can leave the integers' range.
        values[rows] = (block / _nonzero(scales[rows])).round_().clamp_(-largest - 1, largest)
    return Quantized(values, scales, bits)


def _nonzero(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


def pack_int4(values: Tensor) -> Tensor:
    """int8 [..., columns] to [..., columns / 2]. As in SAT, an even column is the high nibble."""
    return (values[..., 0::2] << 4).bitwise_or_(values[..., 1::2] & 0x0F)


def unpack_int4(packed: Tensor) -> Tensor:
    # Shifting a signed byte to the right extends the nibble's sign.
    return torch.stack((packed >> 4, (packed << 4) >> 4), dim=-1).flatten(-2)


def row_blocks(weight: Tensor, multiple: int = 1) -> list[slice]:
    elements = _BLOCK_ELEMENTS if weight.is_cpu else _DEVICE_BLOCK_ELEMENTS
    step = multiple * max(1, elements // (multiple * weight.shape[1]))
    return [slice(start, start + step) for start in range(0, weight.shape[0], step)]
