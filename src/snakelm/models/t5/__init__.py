"""T5, original and gated: an encoder's layers followed by a decoder's, trained to fill spans."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from snakelm.config import ModelConfig
from snakelm.core.errors import UserError
from snakelm.kernels import IGNORED_LABEL
from snakelm.models.architecture import EncoderDecoder, Example, Ids, Window, with_vocabulary
from snakelm.models.spec import ModelSpec
from snakelm.models.t5.config import T5Config
from snakelm.models.t5.prompting import WRITTEN_SENTINEL, SourceToTarget
from snakelm.models.t5.spans import SENTINELS, Corruption
from snakelm.models.t5.spec import t5_spec

if TYPE_CHECKING:
    from snakelm.kernels.attention import AttentionKind
    from snakelm.models.layers import Stage
    from snakelm.tokenizers.tokenizer import AnyTokenizer

RELEASED_VOCABULARY = 32100  # the tokens of Google's models, of which the last 100 are sentinels


class T5(EncoderDecoder):
    config: T5Config
    config_class = T5Config
    export_format = "hf"
    trained_weights_overflow_fp16 = True
    scored = "the targets of span corruption: 15% of the tokens, with sentinels and the end token"
    scores_whole_text = False

    def __init__(self, config: T5Config) -> None:
        super().__init__(config)
        self.target_length = config.target_length
        # Without a tokenizer's word, the ids are those of the released models.
        self.start_id = config.start_id or 0
        self.end_id = 1 if config.end_id is None else config.end_id
        first = config.sentinel_id or min(self.vocab_size, RELEASED_VOCABULARY) - 1
        self.sentinels = range(first, max(first - SENTINELS, -1), -1)
        self.marker_ids = (*self.sentinels, self.end_id)

    def declare(self) -> ModelSpec:
        return t5_spec(self.config, self.vocab_size, self.config.seq_length, self.target_length)

    def make_stage(self, layers: range, attention: "AttentionKind", head: bool) -> "Stage":
        from snakelm.models.t5.modules import T5Stage

        return T5Stage(self.config, self.spec, layers, attention, head)

    @staticmethod
    def is_added_token(token: str) -> bool:
        return bool(WRITTEN_SENTINEL.fullmatch(token))

    @classmethod
    def complete(cls, config: ModelConfig, tokenizer: "AnyTokenizer") -> ModelConfig:
        """A tokenizer that has no sentinels gets them after its last token."""
        known = tokenizer.vocabulary()
        ids = {
            "start_id": known.get("<pad>", tokenizer.end_id),
            "end_id": tokenizer.end_id,
            "sentinel_id": known.get("<extra_id_0>", tokenizer.vocab_size + SENTINELS - 1),
        }
        ids |= config.model_dump(include=set(ids), exclude_none=True)
        needed = max(tokenizer.vocab_size, max(ids.values()) + 1)
        return with_vocabulary(config.model_copy(update=ids), needed)

    @cached_property
    def _corruption(self) -> Corruption:
        corruption = Corruption.filling(self.config.seq_length)
        if corruption.target_length > self.target_length:
            raise UserError(
                f"span corruption at model.seq_length {self.config.seq_length} gives targets of "
                f"{corruption.target_length} tokens, but model.target_length is "
                f"{self.target_length}. Raise it, or leave it out."
            )
        return corruption

    @property
    def text_length(self) -> int:
        return self._corruption.text_length

    def example(self, sample: np.ndarray, seed: Sequence[int]) -> Example:
        random = np.random.default_rng(seed)
        return self.pair_example(*self._corruption.apply(sample, self.sentinels, random))

    def windows(self, opening: Ids, ids: Ids, length: int) -> Iterator[Window]:
        """The spans follow from the text alone, so every model with its tokens gets the same."""
        size = Corruption.filling(length).text_length
        for start in range(0, len(ids) - 1, size):  # a single token has none to keep
            text = np.asarray(ids[start : start + size], np.int64)
            random = np.random.default_rng(text)
            source, target = Corruption.of(len(text)).apply(text, self.sentinels, random)
            yield Window([*source.tolist(), self.end_id], [*target.tolist(), self.end_id])

    def pair_example(self, source: np.ndarray, target: np.ndarray) -> Example:
        """Each side is cut to fit, given the end token, and padded."""
        source = np.append(source[: self.config.seq_length - 1], self.end_id)
        target = np.append(target[: self.target_length - 1], self.end_id)
        fed = np.append(self.start_id, target)[: self.target_length]
        return {
            "tokens": _padded(source, self.config.seq_length, self.start_id),
            "source_mask": np.arange(self.config.seq_length) < len(source),
            "decoder_tokens": _padded(fed, self.target_length, self.start_id),
            "labels": _padded(target, self.target_length, IGNORED_LABEL),
        }

    def prompting(self, tokenizer: "AnyTokenizer | None") -> SourceToTarget:
        ids = self.start_id, self.end_id, self.sentinels
        return SourceToTarget(self.vocab_size, tokenizer, *ids)

    def padding_share(self, examples: Example) -> float:
        """The FLOP formulas take the lengths of all the examples at once."""
        sources: Any = examples["source_mask"].sum(-1, dtype=np.float64)
        targets: Any = (examples["labels"] != IGNORED_LABEL).sum(-1, dtype=np.float64)
        unpadded = t5_spec(self.config, self.vocab_size, sources, targets)
        layers = (len(stack.layers) * stack.layer.flops(stack.length) for stack in unpadded.stacks)
        needed = sum(layers, unpadded.head.flops(targets))
        return float(1 - 3 * np.mean(needed) / self.flops_per_sample)


def _padded(ids: np.ndarray, length: int, padding: int) -> np.ndarray:
    return np.pad(ids.astype(np.int64), (0, length - len(ids)), constant_values=padding)
