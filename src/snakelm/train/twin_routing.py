"""How the reference of `snakelm verify` routes tokens to experts.

Rounding decides between two experts that are nearly tied, and the gradients then differ for good.
So the reference sends each token where the layout did, and checks that it would have done so too,
but for rounding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snakelm.kernels import IGNORED_LABEL
from snakelm.models.experts import Router
from snakelm.train.trainer import Trainer


def _routers(model: nn.Module) -> list[Router]:
    return [module for module in model.modules() if isinstance(module, Router)]


class ChoiceRecorder:
    """Watches the routers of one rank of the layout."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._chosen: dict[int, dict[object, Tensor]] = {}  # by layer, and by micro-batch in order
        for stage in trainer.model.stages.values():
            for router in _routers(stage):
                router.register_forward_hook(self._note)

    def _note(self, router: Any, arguments: tuple[Any, ...], result: tuple[Tensor, Tensor]) -> None:
        if (balance := arguments[-1]) is not None:  # in training, where each has its own
            self._chosen.setdefault(router.layer, {})[balance] = result[0]

    def take(self) -> dict[int, Tensor]:
        """By layer, [tokens of the whole batch, k], from the last step. Every rank must call it."""
        trainer, tables = self._trainer, {}
        run, mesh = trainer.run, trainer.mesh
        for layer, spec in trainer.model.architecture.spec.experts.items():
            shape = run.train.global_batch_size, run.model.seq_length, spec.per_token
            table = torch.zeros(shape, dtype=torch.int64, device=mesh.device)
            own = table.chunk(mesh.layout.context, 1)[mesh.coordinates["context"]]
            if (seen := self._chosen.pop(layer, None)) and mesh.tensor_rank == 0:
                for samples, chosen in zip(trainer.positions(0), seen.values(), strict=True):
                    own[samples.start : samples.stop] = chosen.unflatten(0, (len(samples), -1))
            tables[layer] = mesh.sum_(table).flatten(0, 1).cpu()
        return tables


class PlainRouting:
    """A `Balance` for the whole batch, whose loss goes through autograd."""

    def __init__(self, model: nn.Module) -> None:
        self._routers = _routers(model)
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: probabilities and choices
        self._before: Tensor | float = 0.0  # each expert's share of the last step's choices
        self.balance_loss = 0.0
        self.shortfall = 0.0  # the most by which a token's experts were less probable than the best

    def follow(self, choices: dict[int, Tensor]) -> None:
        for router in self._routers:
            router.choose = partial(self._follow, choices[router.layer])  # type: ignore[method-assign]

    def _follow(self, chosen: Tensor, probabilities: Tensor) -> Tensor:
        best = probabilities.topk(chosen.size(1)).values
        missed = best - probabilities.gather(1, chosen).sort(descending=True).values
        self.shortfall = max(self.shortfall, missed.max().item())
        return chosen

    def begin(self, labels: Tensor | None, loss_scale: float) -> None:
        self._seen = {}

    def apply(self, layer: int, probabilities: Tensor, chosen: Tensor) -> Tensor:
        self._seen[layer] = probabilities, chosen
        return probabilities

    def term(self, labels: Tensor) -> Tensor:
        """What is minimised, after a pass. `balance_loss` is then the one that is reported."""
        counted = labels != IGNORED_LABEL
        means = torch.stack([p[counted].mean(0) for p, _ in self._seen.values()])
        experts = means.size(1)
        choices = [chosen[counted].flatten() for _, chosen in self._seen.values()]
        shares = torch.stack([each.bincount(minlength=experts) / len(each) for each in choices])
        self.balance_loss = experts * (shares * means).sum(1).mean().item()
        before, self._before = self._before, shares
        return experts * (before * means).sum(1).mean()
