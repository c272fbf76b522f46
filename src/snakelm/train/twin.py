"""Trains a twin twice on each rank: as its part of the layout, and whole, in plain PyTorch."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import Precision, RunConfig
from snakelm.data.tokens.packing import packed_example
from snakelm.kernels import IGNORED_LABEL
from snakelm.kernels.cross_entropy import plain_linear_cross_entropy
from snakelm.kernels.newton_schulz import plain_orthogonalize
from snakelm.models import architecture_of
from snakelm.models.architecture import Example
from snakelm.models.sharding import Fused, slices_within
from snakelm.models.weights import InitialWeights, WeightSource
from snakelm.parallel.kernel_choice import choose_kernels
from snakelm.parallel.mesh import Mesh, open_mesh
from snakelm.parallel.model import Shard
from snakelm.train.muon import UPDATE_RMS
from snakelm.train.samples import stack, stack_examples
from snakelm.train.trainer import Trainer
from snakelm.train.twin_routing import ChoiceRecorder, PlainRouting


class PlainTrainer:
    """The reference: the whole model and batch on the CPU, with plain attention and loss."""

    def __init__(self, source: WeightSource, run: RunConfig) -> None:
        self.run, self.architecture = run, source.architecture
        self.model = self.architecture.build().to_empty(device="cpu")
        self.routing = PlainRouting(self.model) if self.architecture.spec.experts else None
        self.parameters = dict(self.model.named_parameters())
        for name, parameter in self.parameters.items():
            parameter.data.copy_(source.read(name, self.architecture.weights[name].whole))
        train, weights = run.train, self.architecture.weights
        self.momenta = {
            name: torch.zeros_like(parameter)
            for name, parameter in self.parameters.items()
            if train.optimizer == "muon" and weights[name].hidden
        }
        everything = [p for name, p in self.parameters.items() if name not in self.momenta]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in everything if p.ndim > 1]},
            {"params": [p for p in everything if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups,
            lr=train.lr,
            betas=(train.adam_beta1, train.adam_beta2),
            eps=train.adam_epsilon,
            weight_decay=train.weight_decay,
        )

    def step(self, examples: Example) -> tuple[float, float]:
        """The loss and the gradient norm. The clipped gradients stay in the parameters."""
        parts = {key: torch.from_numpy(values) for key, values in examples.items()}
        tokens, labels = parts.pop("tokens"), parts.pop("labels").flatten()
        with sdpa_kernel(SDPBackend.MATH):
            balance = {"balance": self.routing} if self.routing else {}
            hidden = self.model(tokens, **parts, **balance)
        loss = plain_linear_cross_entropy(
            hidden.flatten(0, 1),
            self.model.output.weight,
            labels,
            self.architecture.vocab_size,
            1 / int((labels != IGNORED_LABEL).sum()),
            z_loss=self.run.train.z_loss,
        )
        self.model.zero_grad()
        balancing = self.run.train.balance_loss * self.routing.term(labels) if self.routing else 0
        (loss + balancing).backward()
        norm = torch.nn.utils.clip_grad_norm_(
            self.parameters.values(), self.run.train.clip_grad_norm
        )
        self.optimizer.step()
        for name in self.momenta:
            self._update_by_muon(name)
        return loss.item(), norm.item()

    @torch.no_grad()
    def _update_by_muon(self, name: str) -> None:
        train, parameter, beta = self.run.train, self.parameters[name], self.run.train.muon_momentum
        assert parameter.grad is not None
        self.momenta[name] = beta * self.momenta[name] + (1 - beta) * parameter.grad
        ahead = beta * self.momenta[name] + (1 - beta) * parameter.grad
        fused = self.architecture.weights[name].fused or Fused((len(parameter),), 1)
        parameter.mul_(1 - train.lr * train.weight_decay)
        for rows in torch.arange(len(parameter)).view(fused.groups, -1).split(fused.segments, 1):
            direction = plain_orthogonalize(ahead[rows.flatten()], train.muon_epsilon)
            parameter[rows.flatten()] -= (
                train.lr * UPDATE_RMS * max(direction.shape) ** 0.5 * direction
            )


def compare_on_this_rank(twin: RunConfig) -> list[tuple[Precision, dict[str, float]]]:
    with open_mesh(twin.parallel, twin.train.device) as mesh:
        precisions: list[Precision] = ["fp32", choose_kernels(twin, mesh.device).precision]
        return [
            (each, _compare(_in_precision(twin, each), mesh)) for each in dict.fromkeys(precisions)
        ]


def _in_precision(twin: RunConfig, precision: Precision) -> RunConfig:
    """Muon magnifies the rounding in a gradient's weak directions. A large epsilon limits that."""
    limit = {"muon_epsilon": 0.3} if twin.train.optimizer == "muon" and precision != "fp32" else {}
    return twin.replace(train={"precision": precision, **limit})


def _compare(twin: RunConfig, mesh: Mesh) -> dict[str, float]:
    architecture, train = architecture_of(twin.model), twin.train
    # Zero biases and unit gains would hide a bias that is added once for each rank.
    for name, weight in architecture.weights.items():
        architecture.weights[name] = replace(weight, std=weight.std or twin.model.init_std)
    source = InitialWeights(architecture, train.seed)
    shape = (train.steps * train.global_batch_size, architecture.text_length)
    samples = np.random.default_rng(train.seed).integers(architecture.vocab_size, size=shape)
    end_id = None
    if train.document_masks:  # a few in each sample
        end_id = samples[samples < architecture.vocab_size // 5] = 0

    def read(positions: range) -> Example:
        if twin.data and twin.data.chat:
            return _conversations(samples[positions], twin.model.seq_length)
        return stack_examples(architecture, samples[positions], train.seed, positions, end_id)

    plain = PlainTrainer(source, twin)
    initial = {name: values.detach().clone() for name, values in plain.parameters.items()}
    trainer = Trainer(architecture, twin, mesh, TrainingState(data_fingerprint="", settings={}))
    trainer.model.load(source)

    recorder = ChoiceRecorder(trainer)
    seen: dict[str, list[float]] = defaultdict(list)
    errors = [torch.zeros(shard.values.shape) for shard in trainer.model.shards]  # of all updates
    summed_loss, targets = trainer.evaluate(read, 0)  # first, as a run from stored weights does
    for first in range(0, len(samples), train.global_batch_size):
        result = trainer.step(trainer.batches(read, first))
        if plain.routing:
            plain.routing.follow(recorder.take())
        loss, norm = plain.step(read(range(first, first + train.global_batch_size)))
        seen["loss"].append(abs(result.loss / loss - 1))
        if first == 0:
            seen["loss"].append(abs(summed_loss / targets / loss - 1))
        if plain.routing:
            reported = result.routing.get("balance_loss", math.inf)
            seen["routing"].append(plain.routing.shortfall)
            seen["balancing loss"].append(abs(reported / plain.routing.balance_loss - 1))
        seen["gradient norm"].append(abs(result.grad_norm / norm - 1))
        for shard, error in zip(trainer.model.shards, errors, strict=True):
            expected = plain.parameters[shard.name]
            assert expected.grad is not None  # the fused update leaves ours unscaled and clipped
            gap = shard.gradient.cpu() - _part_of(expected.grad, shard)
            seen["gradients"].append(_relative(gap, expected.grad))
            # Left to itself, a deep model would magnify rounding from step to step.
            error += shard.values.cpu() - _part_of(expected.detach(), shard)
            shard.values.copy_(_part_of(expected.detach(), shard))
    for shard, error in zip(trainer.model.shards, errors, strict=True):
        change = plain.parameters[shard.name].detach() - initial[shard.name]
        seen["updated weights"].append(_relative(error, change))
    return {
        name: max(mesh.gather(max(v if math.isfinite(v) else math.inf for v in values)))
        for name, values in seen.items()
    }


def _conversations(samples: np.ndarray, length: int) -> Example:
    """Two in each sample, of which some tokens are answers, and then padding."""
    halves = (np.split(sample[:length], [2 + sample[0] % (length - 3)]) for sample in samples)
    return stack([packed_example([(ids, ids % 4 > 0) for ids in both], length) for both in halves])


def _part_of(whole: Tensor, shard: Shard) -> Tensor:
    return whole[slices_within(shard.weight.whole, shard.box)]


def _relative(gap: Tensor, unit: Tensor) -> float:
    """An idle expert has no gradient."""
    return (gap.norm() / unit.norm()).item() if gap.norm() else 0.0
