"""Sorting tokens by expert, and back. Both passes only gather, so every sum has a fixed order."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Permutation(NamedTuple):
    """Of a row for each token and each of its choices."""

    order: Tensor  # [rows]: the choice, counted over all tokens, that each sorted row stands for
    places: Tensor  # [tokens, k]: the sorted row of each choice

    @classmethod
    def sorting(cls, chosen: Tensor) -> "Permutation":
        """`chosen` is [tokens, k]. An expert's tokens keep their order."""
        order = chosen.flatten().argsort(stable=True)
        rows = torch.arange(len(order), device=order.device)
        return cls(order, torch.empty_like(order).scatter_(0, order, rows).view_as(chosen))

    def dispatch(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]."""
        return _Dispatch.apply(x, self)

    def combine(self, rows: Tensor, shares: Tensor | None = None) -> Tensor:
        """Each token's sum of its rows, weighted by any `shares`: [tokens, k]."""
        return _Combine.apply(rows, shares, self)


def count_choices(chosen: Tensor, experts: int, weights: Tensor | None = None) -> Tensor:
    """As `bincount`, for which the host would wait. `weights` has an integer for each token."""
    ones = torch.ones_like(chosen) if weights is None else weights[:, None].expand_as(chosen)
    return chosen.new_zeros(experts).index_add_(0, chosen.flatten(), ones.flatten())


def _spread(x: Tensor, permutation: Permutation) -> Tensor:
    return x.index_select(0, permutation.order // permutation.places.size(1))


def _summed(rows: Tensor, permutation: Permutation, shares: Tensor | None = None) -> Tensor:
    """Detached, or the kernel would make what its own backward pass needs."""
    shares = None if shares is None else shares.detach().to(rows.dtype)
    return F.embedding_bag(permutation.places, rows.detach(), mode="sum", per_sample_weights=shares)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(*permutation)
        return _spread(x, permutation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, Permutation(*ctx.saved_tensors)), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Tensor | None, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(None if shares is None else rows, shares, *permutation)
        return _summed(rows, permutation, shares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, shares, order, places = ctx.saved_tensors
        spread = _spread(gradient, Permutation(order, places))
        if shares is None:
            return spread, None, None
        # In fp16, a sum of scaled gradients could overflow where none of its terms does.
        grad_shares = (spread * rows).sum(1, dtype=shares.dtype)[places]
        return spread.mul_(shares.flatten()[order, None]), grad_shares, None
