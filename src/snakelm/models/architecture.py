"""A model family: its config class, its spec, its training task and its rules for prompts."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from snakelm.config import ModelConfig, TokenizerFiles
from snakelm.core.errors import UserError
from snakelm.kernels import IGNORED_LABEL
from snakelm.models.prompting import Prompting
from snakelm.models.sharding import Weight, Weights
from snakelm.models.spec import (
    EmbeddingSpec,
    FinalNormSpec,
    HeadSpec,
    LayerSpec,
    ModelSpec,
    StackSpec,
    padded_vocabulary,
    vocabulary_table,
)

if TYPE_CHECKING:
    from snakelm.kernels.attention import AttentionKind
    from snakelm.models.layers import Stage
    from snakelm.tokenizers.tokenizer import AnyTokenizer

# A training sample: `tokens`, `labels`, and any further keywords of the family's stages.
Example = dict[str, np.ndarray]
Ids = Sequence[int] | np.ndarray


class Window(NamedTuple):
    """A part of a document, for evaluation."""

    prompt: list[int]  # before the family's `Prompting` adds its markers
    targets: list[int]


class Architecture(ABC):
    """A family at one size. Unless it says otherwise, it is a decoder that continues text."""

    config_class: ClassVar[type[ModelConfig]]
    export_format: ClassVar[str] = "native"  # of a run's model/
    trained_weights_overflow_fp16: ClassVar[bool] = False  # in their activations
    marker_ids: tuple[int, ...] = ()  # labels that the training task adds to the text
    scored: ClassVar[str] = "each token, given those before it"  # by `windows`, in words
    scores_whole_text: ClassVar[bool] = True  # else there are no bits per byte

    def __init__(self, config: ModelConfig) -> None:
        if config.vocab_size is None:
            raise ValueError("model.vocab_size must be filled in first, from the tokenizer")
        self.config = config
        self.vocab_size = config.vocab_size
        self.padded_vocab_size = padded_vocabulary(config.vocab_size)

    @abstractmethod
    def declare(self) -> ModelSpec: ...

    def decoder_of(
        self,
        layers: LayerSpec | dict[int, LayerSpec],
        learned_positions: bool = False,
        tied_head: bool = True,
    ) -> ModelSpec:
        """The spec of a decoder with one kind of layer, or with each kind from a given layer on."""
        config, std = self.config, self.config.init_std
        kinds = layers if isinstance(layers, dict) else {0: layers}
        runs = itertools.pairwise([*kinds, config.layers])
        table, positions = vocabulary_table(config, self.vocab_size, std, tied_head), None
        if learned_positions:
            shape = (config.context_length, config.hidden_size)
            positions = Weight(shape, axis=0, std=std, trained_rows=config.seq_length)
        return ModelSpec(
            EmbeddingSpec(table, config.dropout_at("embedding"), positions),
            tuple(StackSpec(kinds[a], range(a, b), config.seq_length) for a, b in runs),
            HeadSpec(FinalNormSpec("final_norm", kinds[0].norm), table),
        )

    @cached_property
    def spec(self) -> ModelSpec:
        return self.declare()

    @cached_property
    def weights(self) -> Weights:
        """The sharding table."""
        return self.spec.weights()

    def build(
        self, layers: range | None = None, attention: "AttentionKind" = "fused", head: bool = True
    ) -> "Stage":
        """The modules for some layers, or all, on the meta device: shapes without storage.

        The final norm and the output layer follow the model's last layer. Without `head` they are
        left to a further stage, whose `layers` are the empty range at the model's end.
        """
        import torch

        layers = range(self.config.depth) if layers is None else layers
        with torch.device("meta"):
            return self.make_stage(layers, attention, head)

    def make_stage(self, layers: range, attention: "AttentionKind", head: bool) -> "Stage":
        from snakelm.models.decoder import Decoder

        return Decoder(self.spec, layers, attention, head)

    @staticmethod
    def vocab_size_for(tokenizer_size: int) -> int:
        return tokenizer_size

    @staticmethod
    def vocab_size_unread(files: TokenizerFiles) -> int | None:
        """For a tokenizer that the family knows without reading it."""
        return None

    @classmethod
    def complete(cls, config: ModelConfig, tokenizer: "AnyTokenizer") -> ModelConfig:
        """With what follows from the tokenizer."""
        return with_vocabulary(config, cls.vocab_size_for(tokenizer.vocab_size))

    @staticmethod
    def is_added_token(token: str) -> bool:
        """Whether it is one that an export adds to the tokenizer."""
        return False

    @property
    def text_length(self) -> int:
        """How many tokens of text `example` takes."""
        return self.config.seq_length + 1

    def example(self, sample: np.ndarray, seed: Sequence[int]) -> Example:
        """The task for a run of text. By default, to predict each next token."""
        example = {"tokens": sample[:-1], "labels": sample[1:]}
        if self.spec.attention.rotary_base is not None:  # a stage may see only part of the sequence
            example["positions"] = np.arange(len(sample) - 1)
        return example

    def windows(self, opening: Ids, ids: Ids, length: int) -> Iterator[Window]:
        """What evaluating a document scores, feeding `length` tokens at most at a time.

        Each token is scored once. The last window reaches back as far as the others are long.
        """
        line = np.concatenate([np.asarray(part, np.int32) for part in (opening, ids)])
        start = max(1, len(opening))
        for stop in (*range(length + 1, len(line), length), len(line)):
            if start < stop:
                prompt = line[max(0, stop - length - 1) : start]
                yield Window(prompt.tolist(), line[start:stop].tolist())
                start = stop

    def padding_share(self, examples: Example) -> float:
        """The share of these stacked examples' FLOPs that goes to padding: after the last label."""
        is_learnt = examples["labels"][:, ::-1] != IGNORED_LABEL
        return float(1 - np.logical_or.accumulate(is_learnt, axis=1).mean())

    def prompting(self, tokenizer: "AnyTokenizer | None") -> Prompting:
        return Prompting(self.vocab_size, tokenizer)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token is not sent to."""
        return self.parameters - sum(each.idle_parameters for each in self.spec.experts.values())

    @property
    def tokens_per_sample(self) -> int:
        """That pass through the model, padding included."""
        return sum(self.spec.lengths)

    def layer_flops(self) -> list[int]:
        """Forward FLOPs of each layer, for one sample."""
        each = [(stack.layer.flops(stack.length), stack.layers) for stack in self.spec.stacks]
        return [flops for flops, layers in each for _ in layers]

    def head_flops(self) -> int:
        """Forward FLOPs of the output layer, for one sample."""
        return self.spec.head.flops(self.spec.lengths[-1])

    @cached_property
    def flops_per_sample(self) -> int:
        """Of training: the forward pass, and twice that for the backward pass."""
        return 3 * (sum(self.layer_flops()) + self.head_flops())

    @property
    def flops_per_sample_causal(self) -> int:
        """With the masked part of causal attention left out, as Megatron-LM counts."""
        masked = sum(
            len(stack.layers) * stack.layer.attention.masked_flops(stack.length)
            for stack in self.spec.stacks
        )
        return self.flops_per_sample - 3 * masked

    @property
    def flops_per_sample_6n(self) -> int:
        """The rule of thumb: every token of the input passes through every active parameter."""
        return 6 * self.active_parameters * self.config.seq_length

    def hardware_flops_per_sample(self, recompute: bool) -> int:
        """With the layers' second forward pass, under activation checkpointing."""
        return self.flops_per_sample + (sum(self.layer_flops()) if recompute else 0)


class EncoderDecoder(Architecture):
    """What training on pairs asks of a family whose config `has_encoder`."""

    start_id: int  # the decoder's first input
    end_id: int  # of a source and of a target
    target_length: int

    @abstractmethod
    def pair_example(self, source: np.ndarray, target: np.ndarray) -> Example:
        """With `source_mask` and `decoder_tokens`."""


def with_vocabulary(config: ModelConfig, needed: int) -> ModelConfig:
    if (config.vocab_size or needed) < needed:
        raise UserError(
            f"model.vocab_size ({config.vocab_size}) is below the {needed} that the tokenizer "
            "needs. Leave the key out, or set tokenizer to the one that the model was made for."
        )
    return config.model_copy(update={"vocab_size": config.vocab_size or needed})
