"""Taking a step's micro-batches through a rank's stages. `pipeline.py` has the other way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from snakelm.config import ParallelConfig
from snakelm.models.layers import Stage


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # [samples, length]
    labels: Tensor
    seed: int | None = None  # of the dropout masks
    extras: dict[str, Any] = field(default_factory=dict)  # what else the family's stages take

    def keywords(self, loss_scale: float) -> dict[str, Any]:
        return {"labels": self.labels, "seed": self.seed, "loss_scale": loss_scale, **self.extras}


class Runner(Protocol):
    def run(self, batches: Sequence[MicroBatch], loss_scale: float) -> list[Tensor]:
        """The scaled losses, on the last stage. Gradients are made unless they are turned off."""


class Accumulator:
    """For a model in one stage."""

    def __init__(self, stage: Stage, layout: ParallelConfig, has_fsdp: bool) -> None:
        self.stage: Any = stage
        self._has_fsdp = has_fsdp
        self._always_reduces = layout.divides("gradients")
        self._always_reshards = layout.divides("weights")

    def run(self, batches: Sequence[MicroBatch], loss_scale: float) -> list[Tensor]:
        losses = []
        for batch in batches:
            if self._has_fsdp:
                is_last = batch is batches[-1]
                self.stage.set_is_last_backward(is_last)
                self.stage.set_requires_gradient_sync(is_last or self._always_reduces)
                self.stage.set_reshard_after_backward(is_last or self._always_reshards)
            loss = self.stage(batch.tokens, **batch.keywords(loss_scale))
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return losses
