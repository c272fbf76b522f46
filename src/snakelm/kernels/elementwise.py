"""RMSNorm, SwiGLU, GELU and RoPE. For the backward pass, the first three keep only their inputs.

A CPU runs each in C. The compiler gets the plain form, which it fuses itself.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snakelm.kernels.native import library, rows

_FEWEST_GELUS = 1 << 16  # below this, PyTorch's one call takes less time than a function in Python


def plain_rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)


def plain_swiglu(x: Tensor) -> Tensor:
    """The last axis has a value and then a gate for each unit."""
    value, gate = _values_and_gates(x)
    return value * F.silu(gate)


def plain_rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [batch, length, groups, heads, size]. The two halves of each are paired."""
    a, b = heads.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    if torch.compiler.is_compiling():
        return _never_kept(plain_rms_norm, x, gain, epsilon)
    # On an accelerator, PyTorch's own is one kernel.
    return (_RMSNorm.apply if library.supports(x, gain) else plain_rms_norm)(x, gain, epsilon)


def swiglu(x: Tensor) -> Tensor:
    return _never_kept(plain_swiglu, x) if torch.compiler.is_compiling() else _SwiGLU.apply(x)


def gelu_tanh(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or x.numel() < _FEWEST_GELUS or not library.supports(x):
        return F.gelu(x, approximate="tanh")
    return _GELU.apply(x)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With the bits of `plain_rotate`, whose gradient in 16 bits is rounded twice."""
    rounds_alike = heads.dtype == torch.float32 or not heads.requires_grad
    if torch.compiler.is_compiling() or not (rounds_alike and library.supports(heads)):
        return plain_rotate(heads, cos, sin)
    return _Rotate.apply(heads, cos, sin)


def _never_kept(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Left to itself, the compiler keeps whatever a matmul's backward pass reads."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _values_and_gates(x: Tensor) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, 2)).unbind(-1)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(x, gain)
        return rows.rms_norm(x, gain, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        return *rows.rms_norm_backward(x, gain, ctx.epsilon, gradient), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        if library.supports(x):
            return rows.swiglu(x)
        value, gate = _values_and_gates(x)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if library.supports(x):
            return rows.swiglu_backward(x, gradient)
        grad_x = x.new_empty(x.shape)
        (value, gate), (grad_value, grad_gate) = _values_and_gates(x), _values_and_gates(grad_x)
        torch.mul(gradient, F.silu(gate), out=grad_value)
        torch.ops.aten.silu_backward(gradient * value, gate, grad_input=grad_gate)
        return grad_x


class _GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return rows.gelu(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return rows.gelu_backward(x, gradient)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rows.rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rows.rotate(gradient, cos, sin, back=True), None, None
