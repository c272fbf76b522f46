"""A whole model, put together from parts: an embedding, stacks of like layers, and a head."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from snakelm.config import ModelConfig
from snakelm.kernels import AttentionFeatures
from snakelm.models.costs import Footprint, Operation, Timer
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.parts import AttentionSpec, MLPSpec, NormSpec, Part, weights_of
from snakelm.models.sharding import Weight, Weights, overlap, under

VOCAB_MULTIPLE = 128


@dataclass(frozen=True, eq=False)
class LayerSpec(Part):
    """Each sublayer has a norm before it, and dropout between it and the residual stream."""

    norm: NormSpec
    attention: AttentionSpec
    mlp: MLPSpec | ExpertsSpec
    cross: AttentionSpec | None = None  # to an encoder's output
    deepnorm_alpha: float | None = None  # the residual is then the norm's output, times this

    @property
    def sublayers(self) -> dict[str, Part]:
        named = {"attention": self.attention, "cross": self.cross, "mlp": self.mlp}
        return {name: part for name, part in named.items() if part}

    @property
    def dropout(self) -> float:
        return self.norm.config.dropout_at("residual")

    def weights(self) -> Weights:
        weights: Weights = {}
        for name, part in self.sublayers.items():
            weights |= weights_of([(f"{name}_norm", self.norm), (name, part)])
        return weights

    def flops(self, length: int) -> int:
        return sum(part.flops(length) for part in self.sublayers.values())

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        norm = self.norm.memory(sizes, length)
        dropout = sizes.dropout(sizes.stream(length), self.dropout)
        operations = []
        for part in self.sublayers.values():
            matmul, *rest = part.memory(sizes, length)
            if self.norm.is_recomputed and not sizes.gathers_sequence:
                matmul = matmul._replace(kept=0)
            operations += [*norm, matmul, *rest, dropout]
        return operations

    def time(self, timer: Timer, length: int) -> None:
        stream = timer.stream(length)
        for part in self.sublayers.values():
            self.norm.time(timer, length)
            part.time(timer, length)
            if self.dropout:
                timer.dropout(stream, self.dropout)
                timer.recompute_to_here()
            timer.move(3 * stream, 3 * stream)  # the residual


@dataclass(frozen=True, eq=False)
class EmbeddingSpec(Part):
    tokens: Weight
    dropout: float
    positions: Weight | None = None  # if they are learned

    def weights(self) -> Weights:
        positions = {"positions.weight": self.positions} if self.positions else {}
        return {"tokens.weight": self.tokens} | positions

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        return [sizes.dropout(sizes.stream(length), self.dropout)]

    def time(self, timer: Timer, length: int) -> None:
        """The backward pass fills a gradient of the whole table."""
        rows, hidden = self.tokens.shape
        values = timer.samples * length * hidden
        timer.move(5 * values, 3 * values + rows * hidden / timer.tensor, kernels=3)
        if timer.tensor > 1:
            timer.move(2 * values, 2 * values, kernels=5)
            timer.leave(length)
        timer.dropout(timer.stream(length), self.dropout)


@dataclass(frozen=True, eq=False)
class FinalNormSpec(Part):
    """What follows a stack's last layer."""

    name: str
    norm: NormSpec
    dropout: float = 0.0

    def weights(self) -> Weights:
        return under(self.name, self.norm.weights())

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        return [*self.norm.memory(sizes, length), sizes.dropout(sizes.stream(length), self.dropout)]

    def time(self, timer: Timer, length: int) -> None:
        """Small beside the output layer, so every kind is timed as a plain LayerNorm."""
        timer.run("layer_norm", timer.stream(length))


@dataclass(frozen=True, eq=False)
class HeadSpec(Part):
    """The last norm, the output layer and the loss."""

    final_norm: FinalNormSpec
    table: Weight  # the embedding's own, if that is tied

    def weights(self) -> Weights:
        name = "tokens.weight" if self.table.tied else "head.weight"
        return self.final_norm.weights() | {name: self.table}

    def flops(self, length: int) -> int:
        return 2 * length * math.prod(self.table.shape)

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        """Up to the loss, which keeps gradients and not activations."""
        return self.final_norm.memory(sizes, length)

    def loss_memory(self, sizes: Footprint, length: int) -> Operation:
        return sizes.loss(length, self.table.local_shape(sizes.tensor)[0])

    def time(self, timer: Timer, length: int) -> None:
        self.final_norm.time(timer, length)
        timer.loss(length, self.table.shape[0])


@dataclass(frozen=True, eq=False)
class StackSpec:
    """A run of layers that are alike."""

    layer: LayerSpec
    layers: range
    length: int  # the tokens of a sample that pass through them
    final_norm: FinalNormSpec | None = None  # the last stack's is in the head

    def shared_weights(self) -> Weights:
        """Those that all its layers use."""
        return {}

    def shared_memory(self, sizes: Footprint, recompute: bool) -> Operation:
        """What all its layers read, and give a gradient."""
        return Operation(0)

    def cached_tokens(self, prompt: int, generated: int) -> int:
        """In each layer's KV cache, while the model continues one prompt."""
        return prompt + generated


@dataclass(frozen=True, eq=False)
class ModelSpec:
    embedding: EmbeddingSpec
    stacks: tuple[StackSpec, ...]
    head: HeadSpec

    @property
    def attention(self) -> AttentionSpec:
        """The first layer's. One kind of kernel serves them all."""
        return self.stacks[0].layer.attention

    @cached_property
    def experts(self) -> dict[int, ExpertsSpec]:
        """By the layers that have them."""
        mlps = ((layer, stack.layer.mlp) for stack in self.stacks for layer in stack.layers)
        return {layer: mlp for layer, mlp in mlps if isinstance(mlp, ExpertsSpec)}

    def attention_features(self, length: int) -> AttentionFeatures:
        """For a text of up to so many tokens, without dropout."""
        first = self.attention
        return AttentionFeatures(
            first.config.head_size,
            prefix_lm=first.prefix_lm,
            biased=first.relative_bias,
            group_size=first.group_size,
            rotary=first.rotary_base is not None,
            window=any(stack.layer.attention.window_within(length) for stack in self.stacks),
        )

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """Of each side of a sample: the tokens of a decoder, after those of any encoder."""
        return tuple(self.attention.config.lengths.values())

    def weights(self) -> Weights:
        weights = self.embedding.weights()
        for stack in self.stacks:
            weights |= stack.shared_weights()
            layer = stack.layer.weights()
            for index in stack.layers:
                weights |= under(f"blocks.{index}", layer)
            weights |= stack.final_norm.weights() if stack.final_norm else {}
        return weights | self.head.weights()

    def stacks_in(self, layers: range) -> list[StackSpec]:
        """Cut down to what a pipeline stage with these layers has of them."""
        stacks = []
        for stack in self.stacks:
            (own,) = overlap((stack.layers,), (layers,))
            final_norm = stack.final_norm if own.stop == stack.layers.stop else None
            if own:
                stacks.append(replace(stack, layers=own, final_norm=final_norm))
        return stacks

    def weights_outside_layers(self, layers: range, is_last: bool) -> Weights:
        """Of a pipeline stage."""
        weights = self.embedding.weights() if layers.start == 0 else {}
        for stack in self.stacks_in(layers):
            weights |= stack.shared_weights()
            weights |= stack.final_norm.weights() if stack.final_norm else {}
        return weights | (self.head.weights() if is_last else {})


def padded_vocabulary(size: int) -> int:
    return math.ceil(size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def vocabulary_table(config: ModelConfig, vocab_size: int, std: float, tied: bool) -> Weight:
    """A token embedding or an output layer. Its rows from `vocab_size` on are padding."""
    shape = (padded_vocabulary(config.vocab_size or vocab_size), config.hidden_size)
    return Weight(shape, axis=0, tied=tied, std=std, real_rows=vocab_size)
