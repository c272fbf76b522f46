"""An accelerator's ways to multiply by a weight. What a kernel does not take goes the plain way.

PyTorch's packed kernels are private, and only this file names them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.gpu import gemv
from snakelm.kernels.quantized import Quantized, pack_int4
from snakelm.kernels.quantized_linear import Packed, multiply_by_expanding, pack_rows

_INT4_GROUP_SIZES = (32, 64, 128, 256)
_INT4_TILE = 16  # columns, and outputs too. NVIDIA's tiles have only 8 outputs


def gemv_takes(weight: Tensor | Quantized, dtype: torch.dtype) -> bool:
    if isinstance(weight, Tensor):
        is_fit = gemv.takes(dtype, weight.size(1))
        return is_fit and gemv.module_of(weight.device, dtype, 16, None) is not None
    values, scales, bits = weight.values, weight.scales, weight.bits
    is_fit = gemv.takes(dtype, values.size(1), bits, scales.size(1))
    return is_fit and gemv.module_of(values.device, dtype, bits, scales.dtype) is not None


def multiply_floats(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (gemv.multiply if gemv.supports(x, weight) else F.linear)(x, weight, bias)


def multiply_integers(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if gemv.supports(x, weight.values, weight.scales, weight.bits):
        return gemv.multiply(x, weight.values, bias, weight.scales, weight.bits)
    return multiply_by_expanding(x, weight, bias)


def int8pack_takes(weight: Quantized | Packed, _: torch.dtype) -> bool:
    """It has one scale for each row, and indices of 32 bits."""
    return weight.scales.size(1) == 1 and weight.values.numel() < 2**31


def multiply_int8pack(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    # It has no tiles, so it would read the whole weight for each row of a prefill.
    if not int8pack_takes(weight, x.dtype) or x.numel() > gemv.MOST_ROWS[8] * x.size(-1):
        return multiply_by_expanding(x, weight, bias)
    return _finished(
        torch._weight_int8pack_mm(_rows(x), weight.values, weight.scales[:, 0]), x, bias
    )


def int4pack_takes(weight: Quantized, dtype: torch.dtype) -> bool:
    """It also needs NVIDIA's Ampere or AMD's CDNA 2, which a trial shows."""
    return dtype == torch.bfloat16 and _int4_group_size(weight) in _INT4_GROUP_SIZES


def pack_int4pack(weight: Quantized) -> Packed:
    """In the matrix units' own tiles. A nibble stands for (itself - 8) x scale + offset."""
    if not int4pack_takes(weight, torch.bfloat16):
        return pack_rows(weight)
    outputs, width = weight.values.shape
    spare = 0, 0, 0, -outputs % _INT4_TILE
    nibbles = F.pad(pack_int4(weight.values), spare).view(torch.uint8).bitwise_xor(0x88)
    tiles = torch._convert_weight_to_int4pack(
        nibbles.contiguous(), math.gcd(width // _INT4_TILE, 8)
    )
    scales = weight.scales.repeat_interleave(weight.group_size // _int4_group_size(weight), dim=1)
    scales = F.pad(scales.bfloat16(), spare).T
    return Packed(
        tiles, torch.stack((scales, torch.zeros_like(scales)), 2).contiguous(), 4, outputs
    )


def multiply_int4pack(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Nothing else reads its tiles, so it does prefill too."""
    if weight.values.dtype != torch.int32:
        return multiply_by_expanding(x, weight, bias)
    group_size = x.size(-1) // len(weight.scales)
    result = torch._weight_int4pack_mm(_rows(x), weight.values, group_size, weight.scales)
    return _finished(result[:, : weight.outputs], x, bias)


def _int4_group_size(weight: Quantized) -> int:
    """A longer group, such as a whole row, is cut into several with the same scale."""
    return math.gcd(weight.group_size, _INT4_GROUP_SIZES[-1])


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1)).contiguous()


def _finished(result: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """Some releases' int8 kernel returns fp32."""
    result = result if bias is None else result + bias
    return result.to(x.dtype).contiguous().view(*x.shape[:-1], -1)
