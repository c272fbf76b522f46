"""A CPU's counterpart of a CUDA graph: a function's operations, to run again on the same memory.

Each matmul pushes Python and PyTorch out of a core's caches, so a view or a small operation
between two costs ten times its usual time. A replay has no views, and runs the kernels in C
that follow one another in a single call.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from snakelm.kernels.native import library
from snakelm.kernels.native.rows import REPLACEMENTS

_POOLED = {"empty_like", "new_empty", "new_empty_strided"}
_LASTING = {"empty", "empty_strided"}
_DESCRIPTIONS = (int, torch.Size, torch.dtype, torch.device)
_READING = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}


class CpuGraph(TorchFunctionMode):
    """As in a CUDA graph, what the host decided while it recorded stays decided.

    And as there, an empty tensor that is made like another has the memory of earlier ones. So it
    holds nothing from one replay to the next. One from `torch.empty` has its own, and does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        self._pool = _Pool()
        self._operands: dict[int, torch.UntypedStorage] = {}  # of the kernels, to keep them alive

    def record(self, function: Callable[[], Tensor]) -> Tensor:
        """Run it. `replay` then writes to the same result."""
        with self:
            return function()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is library.call:
            return self._call_kernel(*args)
        if name in _READING:
            raise RuntimeError(f"a graph cannot read a tensor, as {name} does")
        if function in REPLACEMENTS:
            with self:
                if (result := REPLACEMENTS[function](*args, **kwargs)) is not None:
                    return result
        if isinstance(result := function(*args, **kwargs), _DESCRIPTIONS) or name in _LASTING:
            return result
        if name in _POOLED:
            return self._pool.like(result)
        if result is None or _is_in_place(name) or kwargs.get("out") is not None:
            self._calls.append(partial(function, *args, **kwargs))
        elif _is_new(result, args):
            self._calls.append(partial(_again, partial(function, *args, **kwargs), result))
        return result

    def _call_kernel(self, name: str, *arguments: library.Argument) -> None:
        call = library.Calls()
        call.append(name, arguments)
        call()
        if self._calls and isinstance(self._calls[-1], library.Calls):
            self._calls[-1].extend(call)
        else:
            self._calls.append(call)
        for storage in map(Tensor.untyped_storage, _tensors(arguments)):
            if storage.data_ptr() not in self._pool.blocks:
                self._operands[id(storage)] = storage


def run_afresh(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, which may read tensors: a `CpuGraph` calls it again in every replay.

    Its result must be a new tensor, of a shape that follows from `x`'s.
    """
    if has_torch_function((x,)):
        return handle_torch_function(run_afresh, (x,), function, x)
    return function(x)


class _Pool:
    """Memory that serves again once its tensor has died, so all layers use the same few blocks."""

    def __init__(self) -> None:
        self.blocks: dict[int, np.ndarray] = {}  # by address
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)  # by bytes

    def like(self, empty: Tensor) -> Tensor:
        if not (empty.is_cpu and (size := empty.untyped_storage().nbytes())):
            return empty
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        lease = block[:]  # it lives as long as the tensor and its views
        weakref.finalize(lease, free.append, block)
        tensor = torch.frombuffer(lease, dtype=empty.dtype)
        self.blocks[tensor.data_ptr()] = block
        return tensor.as_strided(empty.shape, empty.stride())


def _is_in_place(name: str) -> bool:
    return name.startswith("__i") and name != "__invert__" if "__" in name else name.endswith("_")


def _tensors(value: Any) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _is_new(result: Any, args: Sequence[Any]) -> bool:
    """Whether it has tensors that are no views of the arguments."""
    if not (made := [tensor for tensor in _tensors(result) if tensor.numel()]):
        return False
    dense = [tensor for tensor in _tensors(args) if not tensor.is_mkldnn]  # it hides its storage
    given = {tensor.untyped_storage().data_ptr() for tensor in dense}
    return any(tensor.untyped_storage().data_ptr() not in given for tensor in made)


def _again(call: Callable[[], object], result: Any) -> None:
    if isinstance(result, Tensor):
        result.copy_(call())  # type: ignore[arg-type]
    else:
        for old, new in zip(_tensors(result), _tensors(call()), strict=True):
            old.copy_(new)
