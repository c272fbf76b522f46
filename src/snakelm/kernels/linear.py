"""The ways of computing a linear layer's product at inference. Which is fastest is measured."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Method:
    prepare: Callable[[Tensor], Tensor]  # an [out, in] weight, in the layout that `multiply` takes
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (input, prepared weight, bias)
    opaque: bool = False  # rows cannot be looked up in the prepared weight


def _transpose_storage(weight: Tensor) -> Tensor:
    """The same matrix, stored [in, out]. The BLAS library then runs another kernel."""
    return weight.T.contiguous().T


def _onednn_pack(weight: Tensor) -> Tensor:
    # The number is a hint of the input's rows. Without one, the weight may be left unblocked.
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)


def _onednn_multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


DEFAULT_METHOD = "linear"
METHODS = {
    "linear": Method(Tensor.contiguous, F.linear),
    "transposed": Method(_transpose_storage, F.linear),
    "onednn": Method(_onednn_pack, _onednn_multiply, opaque=True),
}


def available_methods(device: torch.device, dtype: torch.dtype) -> dict[str, Method]:
    """Those that run here. oneDNN's depend on the build, and on the CPU's instructions."""
    weight = torch.zeros(16, 16, device=device, dtype=dtype)
    methods = {}
    for name, method in METHODS.items():
        try:
            method.multiply(weight, method.prepare(weight), None)
        except (RuntimeError, AttributeError):
            if name == DEFAULT_METHOD:
                raise
        else:
            methods[name] = method
    return methods
