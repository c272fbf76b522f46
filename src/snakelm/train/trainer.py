"""One step of training, on one rank."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import Precision, RunConfig, TrainConfig
from snakelm.models import Architecture
from snakelm.models.architecture import Example
from snakelm.parallel.compiling import choose_compiling
from snakelm.parallel.context import own_tokens
from snakelm.parallel.kernel_choice import choose_kernels
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import ShardedModel
from snakelm.parallel.runners import MicroBatch
from snakelm.train.balancing import LoadBalancer
from snakelm.train.muon import ShardedMuon
from snakelm.train.optimizer import ShardedAdamW
from snakelm.train.schedule import learning_rate

# Global positions -> their examples, stacked.
ReadSamples = Callable[[range], Example]

LARGEST_LOSS_SCALE = 2.0**32
DIVERGED_FACTOR = 4  # times the loss of a blind guess

PREFETCHING_DEVICES = ("cuda",)  # a CPU has no core to spare for it


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    lr: float
    loss_scale: float | None
    routing: dict[str, float] = field(default_factory=dict)  # of a model with experts

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def make_optimizer(model: ShardedModel, train: TrainConfig, precision: Precision) -> ShardedAdamW:
    if train.optimizer == "muon":
        return ShardedMuon(model.shards, train, model.mesh, precision)
    return ShardedAdamW(model.shards, train)


class Trainer:
    def __init__(
        self, architecture: Architecture, run: RunConfig, mesh: Mesh, state: TrainingState
    ) -> None:
        self.run, self.mesh, self.state = run, mesh, state
        self.kernels = choose_kernels(run, mesh.device)
        dtype, attention = self.kernels.dtype, self.kernels.attention
        self.is_compiled = choose_compiling(run.train.compile, mesh, dtype)
        self.model = ShardedModel(
            architecture, run, mesh, dtype, attention, self.is_compiled, self.kernels.grouped_matmul
        )
        self.balancer: LoadBalancer | None = None
        if architecture.spec.experts:
            self.balancer = LoadBalancer(architecture, run.train.balance_loss, mesh, state)
        self.optimizer = make_optimizer(self.model, run.train, self.kernels.precision)
        self._tokens_per_step = run.train.global_batch_size * run.model.seq_length
        self.diverged_loss = DIVERGED_FACTOR * math.log(architecture.vocab_size)
        if self.kernels.precision != "fp16":
            state.loss_scale = None
        elif state.loss_scale is None:
            state.loss_scale = run.train.initial_loss_scale

    def positions(self, first: int) -> list[range]:
        """Of this rank's micro-batches, in the global batch that starts at position `first`."""
        size, (index, shards) = self.run.micro_batch_size, self.mesh.shard("samples")
        starts = range(first, first + self.run.train.global_batch_size, size)
        return [range(start, start + size) for start in starts[index::shards]]

    def batches(self, read: ReadSamples, first: int, dropout: bool = True) -> list[MicroBatch]:
        batches, share = [], (self.mesh.coordinates["context"], self.mesh.layout.context)
        for positions in self.positions(first):
            own = own_tokens(read(positions), *share)
            parts = {key: self._sent(values) for key, values in own.items()}
            digest = hashlib.sha256(f"{self.run.train.seed} {positions.start}".encode()).digest()
            seed = int.from_bytes(digest[:7], "little") if dropout else None
            batches.append(MicroBatch(parts.pop("tokens"), parts.pop("labels"), seed, parts))
        return batches

    def _sent(self, values: np.ndarray) -> Any:
        """A number for each sample stays on the host, where it decides what work is skipped.

        It stays an array too, since FSDP2 moves every tensor that a stage is given to the device.
        """
        if values.ndim == 1:
            return values
        tensor, device = torch.from_numpy(values), self.mesh.device
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    def step(self, batches: Sequence[MicroBatch]) -> StepResult:
        """All ranks get the same result, so all skip an overflow together."""
        totals = self.enqueue(batches)
        with self.mesh.clock.span("optimizer"):
            return self._conclude(*totals.tolist())

    def enqueue(self, batches: Sequence[MicroBatch]) -> torch.Tensor:
        """All of a step's work. Gives the loss and the gradient norm.

        The host waits only where it must know how many tokens an expert gets.
        """
        state, train, scale = self.state, self.run.train, self.state.loss_scale or 1.0
        batches = self.balancer.join(batches) if self.balancer else batches
        loss = self.model.backward(batches, scale / self._tokens_per_step)
        with self.mesh.clock.span("optimizer"):
            if self.balancer:
                self.balancer.add_up(batches)
            summed_loss, targets, squared_norm = self.mesh.sum_on_device(
                [loss, self.model.own_targets(batches), self.optimizer.squared_norm()]
            )
            # The mean is over the labels that count, whose number is known only now.
            divisor = scale * (targets / self._tokens_per_step)
            norm = squared_norm.sqrt() / divisor
            if train.clip_grad_norm:
                divisor = divisor * (norm / train.clip_grad_norm).clamp(min=1)
            lr = learning_rate(train, state.step + 1)
            self.optimizer.update(lr, divisor, state.updates, ~norm.isfinite())
            return torch.stack([summed_loss / targets, norm])

    def _conclude(self, loss: float, grad_norm: float) -> StepResult:
        state, train, scale = self.state, self.run.train, self.state.loss_scale or 1.0
        result = StepResult(loss, grad_norm, learning_rate(train, state.step + 1), state.loss_scale)
        if self.balancer:
            result.routing.update(self.balancer.conclude(result.skipped))
        state.updates += not result.skipped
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


class Prefetcher:
    """Stands in for `read`, and reads the next step's samples while the device works on this one.

    An error in reading is raised when those samples are asked for.
    """

    def __init__(self, read: ReadSamples) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "prefetch")  # one, as a sample order keeps state
        self._expected: dict[range, Future[Example]] = {}

    def expect(self, positions: Iterable[range]) -> None:
        self._expected = {each: self._thread.submit(self._read, each) for each in positions}

    def __call__(self, positions: range) -> Example:
        reading = self._expected.pop(positions, None) or self._thread.submit(self._read, positions)
        return reading.result()
