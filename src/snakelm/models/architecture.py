"""What a model family declares: each weight with its sharding, and the cost of each part."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from snakelm.config import ModelConfig
from snakelm.models.prompting import Prompting

if TYPE_CHECKING:
    from snakelm.data.tokenizer import AnyTokenizer
    from snakelm.kernels.attention import AttentionKind
    from snakelm.models.layers import Stage

VOCAB_MULTIPLE = 128

# A training sample: `tokens`, `labels`, and any further keywords of the family's stages.
Example = dict[str, np.ndarray]

# A part of a whole weight: the indices that it covers on each axis.
Box = tuple[range, ...]


def share_of(indices: range, parts: int, part: int) -> range:
    """One of `parts` equal runs of `indices`. As in `torch.chunk`, the last ones may fall short."""
    size = math.ceil(len(indices) / parts)
    return indices[part * size : (part + 1) * size]


def overlap(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def slices_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """The index that finds `inner` in a tensor that holds `outer`."""
    return tuple(
        slice(i.start - o.start, i.stop - o.start) for o, i in zip(outer, inner, strict=True)
    )


@dataclass(frozen=True)
class Fused:
    """Several projections in one weight. Its rows are ordered [group, segment, row].

    QKV has 3 segments in a group for each head, so any even cut leaves each rank whole heads.
    """

    segments: int
    groups: int


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]  # linear layers are [out, in]
    axis: int | None = None  # which tensor-parallel ranks split; None if each has a copy
    fused: Fused | None = None
    tied: bool = False  # held by the first and the last pipeline stage
    mean: float = 0.0  # of the initial values
    std: float = 0.0
    real_rows: int | None = None  # where padding begins, if there is any

    @property
    def whole(self) -> Box:
        return tuple(range(size) for size in self.shape)

    def box(self, tensor_ranks: int, tensor_rank: int) -> Box:
        """The part that one tensor-parallel rank holds."""
        return tuple(
            share_of(indices, tensor_ranks, tensor_rank) if axis == self.axis else indices
            for axis, indices in enumerate(self.whole)
        )


class Architecture(ABC):
    """A family at one size. FLOPs count matrix products alone, and a multiply-add as 2."""

    has_context: ClassVar[bool] = False  # whether the first tokens see each other both ways
    export_format: ClassVar[str] = "hf"  # of a run's model/
    marker_ids: tuple[int, ...] = ()  # labels that the training task adds to the text

    def __init__(self, config: ModelConfig) -> None:
        if config.vocab_size is None:
            raise ValueError("model.vocab_size must be filled in first, from the tokenizer")
        self.config = config
        self.vocab_size = config.vocab_size
        self.padded_vocab_size = math.ceil(config.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @staticmethod
    def vocab_size_for(tokenizer_size: int) -> int:
        return tokenizer_size

    def example(self, sample: np.ndarray, seed: Sequence[int]) -> Example:
        """The task for `seq_length + 1` tokens of text. By default, to predict each next one."""
        return {"tokens": sample[:-1], "labels": sample[1:]}

    def prompting(self, tokenizer: "AnyTokenizer | None") -> Prompting:
        return Prompting(self.vocab_size, tokenizer)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The sharding table, by parameter name."""
        return self.declare_weights()

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def flops_per_sample(self) -> int:
        """Of training: the forward pass, and twice that for the backward pass."""
        return 3 * (sum(self.layer_flops()) + self.head_flops())

    @abstractmethod
    def declare_weights(self) -> dict[str, Weight]: ...

    def token_embedding(self) -> Weight:
        """It is also the output layer."""
        shape, std = (self.padded_vocab_size, self.config.hidden_size), self.config.init_std
        return Weight(shape, axis=0, tied=True, std=std, real_rows=self.vocab_size)

    def norm(self, name: str) -> dict[str, Weight]:
        shape = (self.config.hidden_size,)
        return {f"{name}.weight": Weight(shape, mean=1.0), f"{name}.bias": Weight(shape)}

    def blocks(self, gated: bool = False) -> dict[str, Weight]:
        """Layers of self-attention and an MLP, each with a norm, and with biases throughout."""
        config = self.config
        hidden, ffn, std = config.hidden_size, config.ffn_size, config.init_std
        # Each layer adds to the residual stream twice; this keeps the sum's size level with depth.
        output_std = std / math.sqrt(2 * config.layers)
        qkv = Fused(segments=3, groups=config.heads)
        up, gate = (2 * ffn, Fused(segments=2, groups=ffn)) if gated else (ffn, None)
        block = {
            **self.norm("attention_norm"),
            "attention.qkv.weight": Weight((3 * hidden, hidden), axis=0, fused=qkv, std=std),
            "attention.qkv.bias": Weight((3 * hidden,), axis=0, fused=qkv),
            "attention.out.weight": Weight((hidden, hidden), axis=1, std=output_std),
            "attention.out.bias": Weight((hidden,)),
            **self.norm("mlp_norm"),
            "mlp.up.weight": Weight((up, hidden), axis=0, fused=gate, std=std),
            "mlp.up.bias": Weight((up,), axis=0, fused=gate),
            "mlp.down.weight": Weight((hidden, ffn), axis=1, std=output_std),
            "mlp.down.bias": Weight((hidden,)),
        }
        layers = range(config.layers)
        return {f"blocks.{i}.{name}": weight for i in layers for name, weight in block.items()}

    def layer_flops(self) -> list[int]:
        """Forward FLOPs of each layer, for one sample."""
        length, hidden = self.config.seq_length, self.config.hidden_size
        block = [w.shape for name, w in self.weights.items() if name.startswith("blocks.0.")]
        linear = 2 * length * sum(math.prod(shape) for shape in block if len(shape) == 2)
        attention = 4 * length**2 * hidden  # the full square, masked part included
        return [linear + attention] * self.config.layers

    def head_flops(self) -> int:
        """Forward FLOPs of the output layer, for one sample."""
        return 2 * self.config.seq_length * self.config.hidden_size * self.padded_vocab_size

    @abstractmethod
    def build(self, layers: range | None = None, attention: "AttentionKind" = "fused") -> "Stage":
        """The modules for some layers, or all, on the meta device: shapes without storage."""
