"""A mixture of experts at inference, which reads only the weights of those that tokens chose."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snakelm.kernels.grouped import on_host
from snakelm.kernels.native import gemv
from snakelm.kernels.native.experts import PackedExperts, Routing
from snakelm.kernels.native.gemv import Panels
from snakelm.kernels.native.graph import run_afresh
from snakelm.kernels.permutation import Permutation, count_choices
from snakelm.models.experts import MixtureOfExperts
from snakelm.models.layers import Stage

Routed = Callable[[Tensor], Tensor]  # [tokens, width], to the weighted sum of each one's experts


def adopt_experts(stage: Stage, prepared: Mapping[nn.Module, object], routing: Routing) -> None:
    """Replace training's forward passes. `prepared` has each `Linear`'s weight, as it is held.

    The modules stay, and with them the hooks of tensor parallelism.
    """
    for mixture in _mixtures(stage):
        experts: list[Any] = list(mixture.experts.children())
        ups: list[Any] = [prepared[each.up] for each in experts]
        downs: list[Any] = [prepared[each.down] for each in experts]
        routed: Routed
        if all(isinstance(each, Panels) for each in (*ups, *downs)):
            router, spec = gemv.pack(mixture.router.weight), mixture.spec
            mixture.router.weight = nn.Parameter(router.values, requires_grad=False)
            routed = PackedExperts(router, ups, downs, spec.per_token, spec.normalizes, routing)
        else:
            routed = partial(run_afresh, _Loop(mixture, routing))
        mixture.forward = partial(_forward, routed, mixture.shared)  # type: ignore[method-assign]


def routed_modules(stage: Stage) -> set[nn.Module]:
    """Those that a step reads only if a token chooses them."""
    return {module for mixture in _mixtures(stage) for module in mixture.experts.modules()}


def _mixtures(stage: Stage) -> list[MixtureOfExperts]:
    return [module for module in stage.modules() if isinstance(module, MixtureOfExperts)]


def _forward(routed: Routed, shared: nn.Module | None, x: Tensor, *_: object) -> Tensor:
    result = routed(x.flatten(0, 1)).view_as(x)
    return result if shared is None else result + shared(x, None)


class _Loop:
    """Each chosen expert in turn, by its own methods. The host waits for the router's choices."""

    def __init__(self, mixture: MixtureOfExperts, routing: Routing) -> None:
        self._router, self._routing = mixture.router, routing
        self._experts = list(mixture.experts.children())
        self._expert_bytes = sum(each.nbytes for each in self._experts[0].parameters())

    def __call__(self, tokens: Tensor) -> Tensor:
        real = tokens[: self._routing.real_tokens]
        chosen, shares = self._router(real, None, None)
        chosen = on_host(chosen)  # where sorting them costs no launches
        sizes = count_choices(chosen, len(self._experts)).tolist()
        used = {expert: size for expert, size in zip(self._experts, sizes, strict=True) if size}
        self._routing.count(len(used) * self._expert_bytes)
        sorting = Permutation.sorting(chosen)
        permutation = Permutation(*(each.to(real.device, non_blocking=True) for each in sorting))
        groups = permutation.dispatch(real).split(list(used.values()))
        rows = torch.cat([expert(own, None) for expert, own in zip(used, groups, strict=True)])
        result, padding = permutation.combine(rows, shares), len(tokens) - len(real)
        return F.pad(result, (0, 0, 0, padding)) if padding else result
