"""The experts' matmuls: each group of rows meets a weight of its own. A group may be empty."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.matmul import Recompute, matmul
from snakelm.kernels.memory import short_lived


def on_host(sizes: Tensor) -> Tensor:
    """The only place within a step where the host waits for the device."""
    return sizes.cpu()


class Loop:
    """A matmul for each group."""

    def __init__(self, sizes: Tensor) -> None:
        ends = itertools.accumulate(on_host(sizes).tolist(), initial=0)
        self._groups = [slice(*each) for each in itertools.pairwise(ends)]

    def multiply(self, rows: Tensor, matrices: Sequence[Tensor], transposed: bool) -> Tensor:
        out = short_lived(rows, (len(rows), matrices[0].size(0 if transposed else 1)))
        for group, matrix in zip(self._groups, matrices, strict=True):
            if group.start < group.stop:
                matmul(rows[group], matrix.T if transposed else matrix, out[group])
        return out

    def weight_gradients(self, gradient: Tensor, rows: Tensor) -> Sequence[Tensor]:
        return [matmul(gradient[group].T, rows[group]) for group in self._groups]


class GroupedMatmul:
    """One kernel for all groups, which reads `sizes` on the device."""

    def __init__(self, sizes: Tensor) -> None:
        self._ends, self._is_empty = sizes.cumsum(0, dtype=torch.int32), sizes == 0

    def multiply(self, rows: Tensor, matrices: Sequence[Tensor], transposed: bool) -> Tensor:
        stacked = torch.stack(list(matrices))
        return F.grouped_mm(rows, stacked.mT if transposed else stacked, offs=self._ends)

    def weight_gradients(self, gradient: Tensor, rows: Tensor) -> Sequence[Tensor]:
        """Some devices leave an empty group's unwritten."""
        stacked = F.grouped_mm(gradient.T, rows, offs=self._ends)
        return stacked.masked_fill_(self._is_empty[:, None, None], 0).unbind()


Groups = Loop | GroupedMatmul


def grouped_linear(
    rows: Tensor, groups: Groups, weights: Sequence[Tensor], recompute: Recompute | None = None
) -> Tensor:
    """The weights are [out, in]."""
    return _GroupedLinear.apply(rows, groups, recompute, *weights)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, groups: Groups, recompute: Recompute | None, *weights: Tensor
    ) -> Tensor:
        ctx.groups, ctx.count, ctx.remake = groups, len(weights), recompute and recompute.function
        ctx.save_for_backward(*weights, *(recompute.inputs if recompute else [rows]))
        return groups.multiply(rows, weights, transposed=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradient = ctx.saved_tensors, gradient.contiguous()
        weights, inputs = saved[: ctx.count], saved[ctx.count :]
        rows = ctx.remake(*inputs) if ctx.remake else inputs[0]
        grad_weights = ctx.groups.weight_gradients(gradient, rows)
        del rows
        return ctx.groups.multiply(gradient, weights, transposed=False), None, None, *grad_weights


@cache
def has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Where PyTorch has no such kernel, it loops too, and waits for the device in every call."""
    if device.type != "cuda":
        return False
    noise = torch.randn(7, 64, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    sizes = torch.tensor([37, 0, 1, 90], device=device)
    rows, gradient, weights = noise[:2].flatten(0, 1), noise[1:3].flatten(0, 1), list(noise[3:])

    def results(groups: Groups) -> Tensor:
        products = [groups.multiply(rows, weights, transposed) for transposed in (True, False)]
        return torch.cat([*products, *groups.weight_gradients(gradient, rows)]).float()

    expected = results(Loop(sizes))
    try:
        with _without_waiting():
            found = results(GroupedMatmul(sizes))
    except (RuntimeError, AttributeError):
        return False
    return bool((found - expected).norm() <= 1e-2 * expected.norm())


@contextmanager
def _without_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
