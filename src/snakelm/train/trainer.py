"""One step of training, on one rank."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import RunConfig
from snakelm.models import Architecture
from snakelm.models.architecture import Example
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import ShardedModel
from snakelm.parallel.runners import MicroBatch
from snakelm.train.arithmetic import choose_arithmetic
from snakelm.train.optimizer import ShardedAdamW
from snakelm.train.schedule import learning_rate

# Global positions -> their examples, stacked.
ReadSamples = Callable[[range], Example]

LARGEST_LOSS_SCALE = 2.0**32
DIVERGED_FACTOR = 4  # times the loss of a blind guess


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    lr: float
    loss_scale: float | None

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Trainer:
    def __init__(
        self, architecture: Architecture, run: RunConfig, mesh: Mesh, state: TrainingState
    ) -> None:
        self.run, self.mesh, self.state = run, mesh, state
        self.arithmetic = choose_arithmetic(run, mesh.device)
        self.model = ShardedModel(
            architecture, run, mesh, self.arithmetic.dtype, self.arithmetic.attention
        )
        self.optimizer = ShardedAdamW(self.model.shards, run.train)
        self._tokens_per_step = run.train.global_batch_size * run.model.seq_length
        self.diverged_loss = DIVERGED_FACTOR * math.log(architecture.vocab_size)
        if self.arithmetic.precision != "fp16":
            state.loss_scale = None
        elif state.loss_scale is None:
            state.loss_scale = run.train.initial_loss_scale

    def batches(self, read: ReadSamples, first: int, dropout: bool = True) -> list[MicroBatch]:
        """This rank's part of the global batch that starts at position `first`."""
        size, batches = self.run.micro_batch_size, []
        starts = range(first, first + self.run.train.global_batch_size, size)
        for start in starts[self.mesh.data_rank :: self.mesh.layout.data]:
            examples = read(range(start, start + size))
            parts = {k: torch.from_numpy(v).to(self.mesh.device) for k, v in examples.items()}
            digest = hashlib.sha256(f"{self.run.train.seed} {start}".encode()).digest()
            seed = int.from_bytes(digest[:7], "little") if dropout else None
            batches.append(MicroBatch(parts.pop("tokens"), parts.pop("labels"), seed, parts))
        return batches

    def step(self, batches: Sequence[MicroBatch]) -> StepResult:
        """All ranks get the same result, so all skip an overflow together."""
        scale = self.state.loss_scale or 1.0
        loss = self.model.backward(batches, scale / self._tokens_per_step)
        with self.mesh.clock.span("optimizer"):
            return self._update(loss, batches, scale)

    def _update(
        self, loss: torch.Tensor, batches: Sequence[MicroBatch], scale: float
    ) -> StepResult:
        state, train = self.state, self.run.train
        summed_loss, targets, squared_norm = self.mesh.sum(
            [loss, self.model.own_targets(batches), self.optimizer.squared_norm()]
        )
        # The mean is over the labels that count, whose number is known only now.
        gradient_scale = scale * (targets / self._tokens_per_step)
        result = StepResult(
            loss=summed_loss / targets,
            grad_norm=math.sqrt(squared_norm) / gradient_scale,
            lr=learning_rate(train, state.step + 1),
            loss_scale=state.loss_scale,
        )
        if not result.skipped:
            excess = result.grad_norm / train.clip_grad_norm if train.clip_grad_norm else 1.0
            self.optimizer.update(result.lr, gradient_scale * max(1.0, excess), state.updates)
            state.updates += 1

        state.step += 1
        state.consumed_samples += train.global_batch_size
        state.loss = result.loss if math.isfinite(result.loss) else None
        # An overflow is routine while there is a lower scale to try.
        is_bad = not result.loss < self.diverged_loss or (result.skipped and scale == 1)
        state.bad_steps = state.bad_steps + 1 if is_bad else 0
        self._adjust_loss_scale(result.skipped)
        return result

    def _adjust_loss_scale(self, overflowed: bool) -> None:
        state = self.state
        if state.loss_scale is None:
            return
        state.steps_at_scale += 1
        if overflowed:
            state.loss_scale, state.steps_at_scale = max(1.0, state.loss_scale / 2), 0
        elif state.steps_at_scale >= self.run.train.loss_scale_window:
            state.loss_scale = min(LARGEST_LOSS_SCALE, state.loss_scale * 2)
            state.steps_at_scale = 0

    def evaluate(self, read: ReadSamples, first: int) -> list[float]:
        """The summed loss of one global batch, and the number of its labels."""
        batches = self.batches(read, first, dropout=False)
        return self.mesh.sum([self.model.evaluate(batches), self.model.own_targets(batches)])
