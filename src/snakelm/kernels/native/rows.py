"""rows.c. The replacements take their originals' arguments, and give None if they cannot run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.memory import short_lived
from snakelm.kernels.native import library

_SUMMED_ROWS = 64  # by one thread, for the gradient of a norm's gain


def softmax_(scores: Tensor) -> Tensor:
    """Of fp32 [rows, columns], in place. Returns each row's log-sum-exp, as a column."""
    totals = scores.new_empty(len(scores), 1)
    library.call("softmax", scores, totals)
    return totals


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    out = short_lived(x, x.shape)
    library.call("normalise", _rows(x), gain.expand(x.size(-1)), None, float(epsilon), _rows(out))
    return out


def rms_norm_backward(
    x: Tensor, gain: Tensor, epsilon: float, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `gain`."""
    grad_x, rows = x.new_empty(x.shape), _rows(x)
    sums = x.new_zeros(math.ceil(len(rows) / _SUMMED_ROWS), len(gain), dtype=torch.float32)
    results = _rows(gradient), _rows(grad_x), sums
    library.call("rms_norm_backward", rows, gain, float(epsilon), *results)
    return grad_x, sums.sum(0).to(gain.dtype)


def gelu(x: Tensor) -> Tensor:
    """The tanh approximation."""
    out = x.new_empty(x.shape)
    library.call("gelu", _rows(x), _rows(out))
    return out


def gelu_backward(x: Tensor, gradient: Tensor) -> Tensor:
    grad_x = x.new_empty(x.shape)
    library.call("gelu_backward", _rows(x), _rows(gradient), _rows(grad_x))
    return grad_x


def swiglu(x: Tensor) -> Tensor:
    out = short_lived(x, (*x.shape[:-1], x.size(-1) // 2))
    library.call("swiglu", _rows(x), _rows(out))
    return out


def swiglu_backward(x: Tensor, gradient: Tensor) -> Tensor:
    grad_x = x.new_empty(x.shape)
    library.call("swiglu_backward", _rows(x), _rows(gradient), _rows(grad_x))
    return grad_x


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, back: bool = False) -> Tensor:
    batch, length, _, _, size = heads.shape
    shapes = [(samples, length, 1, 1, size / 2) for samples in (1, batch)]
    if cos.shape not in shapes or sin.shape != cos.shape:
        raise ValueError(f"angles in the shape {cos.shape} cannot rotate {heads.shape}")
    heads = heads if heads.stride(-1) == 1 else heads.contiguous()
    out, angles = heads.new_empty(heads.shape), (_rows(cos.float()), _rows(sin.float()))
    library.call("rotate", heads.flatten(0, 1), *angles, -1.0 if back else 1.0, out.flatten(0, 1))
    return out


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.size(-1))


def _add(a: Tensor, b: Any, **options: Any) -> Tensor | None:
    is_alike = isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)
    return _by_row("add", [a, b]) if is_alike and not options else None


def _gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    return _by_row("gelu", [x]) if approximate == "tanh" else None


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if len(shape) > 1 or weight is None or bias is None or not library.supports(weight, bias):
        return None
    return _by_row("normalise", [x], weight, bias, float(eps))


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor | None:
    if len(shape) > 1 or weight is None or eps is None or not library.supports(weight):
        return None
    return _by_row("normalise", [x], weight, None, float(eps))


def _by_row(name: str, inputs: list[Tensor], *settings: library.Argument) -> Tensor | None:
    if not (all(x.dim() and x.numel() and x.is_contiguous() for x in inputs)):
        return None
    if not library.supports(*inputs):
        return None
    out = torch.empty_like(inputs[0])
    *matrices, result = (x.view(-1, x.size(-1)) for x in (*inputs, out))
    library.call(name, *matrices, *settings, result)
    return out


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    Tensor.add: _add,
    F.gelu: _gelu,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
}
