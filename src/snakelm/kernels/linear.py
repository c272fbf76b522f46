"""The ways of computing a linear layer's GEMM at inference. Which is fastest is measured."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.core.console import say
from snakelm.kernels import quantized_linear
from snakelm.kernels.gpu import driver
from snakelm.kernels.gpu import methods as gpu
from snakelm.kernels.native import gemv, library
from snakelm.kernels.quantized import BITS, quantize

W = TypeVar("W")  # an [out, in] weight: a Tensor, or Quantized
P = TypeVar("P")  # the same, in the layout that `multiply` takes


@dataclass(frozen=True)
class Method(Generic[W, P]):
    prepare: Callable[[W], P]
    multiply: Callable[[Tensor, P, Tensor | None], Tensor]  # (input, prepared weight, bias)
    opaque: bool = False  # rows cannot be looked up in the prepared weight
    look_up: Callable[[Tensor, P, torch.dtype], Tensor] | None = None  # rows, in its own layout
    bits: int | None = None  # of the quantised weights that it takes
    cpu_only: bool = False
    widens: bool = False  # it multiplies 16-bit numbers in fp32
    native: bool = False  # it needs the kernels in C
    # Of an accelerator's own kernel, which only a profile chooses: whether it takes this weight,
    # with inputs of this dtype. Other weights are still multiplied, the plain way.
    takes: Callable[[W, torch.dtype], bool] | None = None


def _transpose_storage(weight: Tensor) -> Tensor:
    """The same matrix, stored [in, out]. The BLAS library then runs another kernel."""
    return weight.T.contiguous().T


def _onednn_pack(weight: Tensor) -> Tensor:
    # The number is a hint of the input's rows. Without one, the weight may be left unblocked.
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)


def _onednn_multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def _multiply_widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() == x.size(-1):  # for a single row, PyTorch widens in registers
        return F.linear(x, weight, bias)
    return quantized_linear.multiply_in_blocks(
        x, len(weight), lambda rows, dtype: weight[rows].to(dtype), bias
    )


def _native_method(bits: int | None) -> Method[Any, Any]:
    return Method(
        gemv.pack, gemv.multiply, look_up=gemv.look_up, bits=bits, cpu_only=True, native=True
    )


# gemm_config.in numbers them in this order.
METHODS: dict[str, Method[Any, Any]] = {
    "linear": Method(Tensor.contiguous, F.linear),
    "transposed": Method(_transpose_storage, F.linear),
    "onednn": Method(_onednn_pack, _onednn_multiply, opaque=True, cpu_only=True),
    "widened": Method(Tensor.contiguous, _multiply_widened, cpu_only=True, widens=True),
    **{
        f"{name}-expand": Method(
            quantized_linear.pack_rows, quantized_linear.multiply_by_expanding, bits=bits
        )
        for name, bits in BITS.items()
    },
    "native": _native_method(None),
    **{f"{name}-native": _native_method(bits) for name, bits in BITS.items()},
    "gemv": Method(Tensor.contiguous, gpu.multiply_floats, takes=gpu.gemv_takes),
    **{
        f"{name}-gemv": Method(
            quantized_linear.pack_rows, gpu.multiply_integers, bits=bits, takes=gpu.gemv_takes
        )
        for name, bits in BITS.items()
    },
    "int8-packed": Method(
        quantized_linear.pack_rows, gpu.multiply_int8pack, bits=8, takes=gpu.int8pack_takes
    ),
    "int4-packed": Method(
        gpu.pack_int4pack, gpu.multiply_int4pack, opaque=True, bits=4, takes=gpu.int4pack_takes
    ),
}


def method_numbers() -> dict[str, int]:
    """In gemm_config.in. The two that are missing belonged to methods of an earlier release."""
    numbers = (number for number in itertools.count() if number not in (4, 6))
    return dict(zip(METHODS, numbers, strict=False))


def available_methods(
    device: torch.device, dtype: torch.dtype, bits: int | None = None, raced: Collection[str] = ()
) -> dict[str, Method[Any, Any]]:
    """Those that run here, default first, for weights of `dtype` or else quantised to `bits`.

    What a CPU has depends on the build of PyTorch, and on its instructions. An accelerator's
    own kernels are neither compiled nor tried unless `raced` names them.
    """
    x = torch.zeros(32, 32, device=device, dtype=dtype)
    weight = quantize(x, bits) if bits else x
    methods = {}
    for name, method in sorted(METHODS.items(), key=lambda n: (not n[1].native, not n[1].widens)):
        pointless = method.widens and dtype == torch.float32
        if method.bits != bits or pointless or (method.cpu_only and device.type != "cpu"):
            continue
        if method.native and library.why_unavailable():
            continue
        if method.takes:
            if name in raced and _passes_trial(name, device, dtype):
                methods[name] = method
            continue
        try:
            prepared = method.prepare(weight)
            for rows in (x[:1], x):  # a method may have a kernel for each
                method.multiply(rows, prepared, None)
        except (RuntimeError, AttributeError):
            if not method.cpu_only:
                raise
        else:
            methods[name] = method
    return methods


@cache
def _passes_trial(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """A kernel that was built for other devices may raise an error, or silently do nothing."""
    if driver.toolkit_of(device) is None:
        return False
    method, noise = METHODS[name], torch.randn(48, 256, generator=torch.Generator().manual_seed(0))
    x, matrix, bias = (
        each.to(device, dtype) for each in (noise[:7], noise[8:], 16 * noise[7, :40])
    )
    weight: Any = quantize(matrix, method.bits) if method.bits else matrix
    exact = weight.dequantize(torch.float32) if method.bits else matrix
    expected = F.linear(x.cpu().float(), exact.cpu().float(), bias.cpu().float())
    try:
        if not (method.takes and method.takes(weight, dtype)):
            return False
        prepared = method.prepare(weight)
        for rows in (1, 2, len(x)):
            error = method.multiply(x[:rows], prepared, bias).cpu() - expected[:rows]
            if not error.norm() <= 2 * torch.finfo(dtype).eps * expected[:rows].norm():
                raise RuntimeError("its results are wrong here")
    except (RuntimeError, AttributeError, TypeError) as problem:
        say(f"The {name} method is left out: " + str(problem).strip().partition("\n")[0])
        return False
    return True
