"""A job's training and validation samples. Imports no torch."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np

from snakelm.data.indexed import TokenFile
from snakelm.data.pairs import PairOrder, held_out_prefix
from snakelm.data.sampling import SampleOrder, count_tokens, split_ranges
from snakelm.errors import UserError
from snakelm.kernels import IGNORED_LABEL
from snakelm.models.architecture import Architecture, Example
from snakelm.models.t5 import T5Architecture
from snakelm.train.job import Job

_UNIGRAM_TOKENS = 50_000_000
_SAMPLES_AT_ONCE = 256


def stack_examples(
    architecture: Architecture, samples: np.ndarray, seed: int, positions: range
) -> Example:
    """Whatever the task draws at random follows from the seed and the sample's position."""
    pairs = zip(samples, positions, strict=True)
    return _stack([architecture.example(sample, (seed, position)) for sample, position in pairs])


def _stack(examples: Sequence[Example]) -> Example:
    return {key: np.stack([example[key] for example in examples]) for key in examples[0]}


class AnyCorpus(Protocol):
    """`training` and `validation` each give an order, of the kind that the same `read` takes."""

    @property
    def can_validate(self) -> bool: ...

    @property
    def training_samples(self) -> int:
        """In one epoch."""

    @property
    def validation_samples(self) -> int:
        """How many `train.eval_batches` asks for."""

    def training(self, segments: Sequence[int]) -> Any: ...

    def validation(self, samples: int) -> Any: ...

    def read(self, order: Any, positions: range) -> Example: ...

    def unigram_loss(self, samples: int) -> float | None: ...


class Corpus:
    """Documents, joined and cut into samples."""

    def __init__(self, job: Job) -> None:
        self._job, self._architecture = job, job.architecture
        self._tokens = TokenFile(job.token_prefix)
        self._train, self._valid, _ = split_ranges(job.run.corpus.split_shares, len(self._tokens))
        self.training([])  # refuses a corpus that is too short

    @property
    def can_validate(self) -> bool:
        return len(self._tokens.span(self._valid)) >= self._architecture.text_length

    @property
    def training_samples(self) -> int:
        return self._samples_in(self._train)

    @property
    def validation_samples(self) -> int:
        train = self._job.run.train
        batches = train.eval_batches if self.can_validate else 0
        if batches == "all":
            batches = math.ceil(self._samples_in(self._valid) / train.global_batch_size)
        return batches * train.global_batch_size

    def training(self, segments: Sequence[int]) -> SampleOrder:
        return self._order(self._train, segments)

    def validation(self, samples: int) -> SampleOrder:
        """The same samples every time, so that the losses compare."""
        return self._order(self._valid, [samples])

    def read(self, order: SampleOrder, positions: range) -> Example:
        samples = np.stack([order[position] for position in positions])
        _check_ids(samples, self._job)
        return stack_examples(self._architecture, samples, self._job.run.train.seed, positions)

    def unigram_loss(self, samples: int) -> float | None:
        """The validation loss of token counts from the training split, each raised by one."""
        if not samples:
            return None
        return _unigram_loss(self, samples, self._tokens, self._train, self._architecture)

    def _samples_in(self, sequences: range) -> int:
        return (len(self._tokens.span(sequences)) - 1) // (self._architecture.text_length - 1)

    def _order(self, sequences: range, segments: Sequence[int]) -> SampleOrder:
        length, seed = self._architecture.text_length - 1, self._job.run.train.seed
        return SampleOrder(self._tokens, sequences, length, seed, segments)


class PairCorpus:
    """Sources with their targets, each cut and padded to a sample."""

    def __init__(self, job: Job) -> None:
        self._job, self._architecture = job, cast(T5Architecture, job.architecture)
        self._tokens = self._held_out = TokenFile(job.token_prefix)
        pairs = len(self._tokens) // 2
        self._train, self._valid, _ = split_ranges(job.run.corpus.split_shares, pairs)
        if job.run.corpus.validation_source:
            self._held_out = TokenFile(held_out_prefix(job.token_prefix))
            self._valid = range(len(self._held_out) // 2)
        if not self._train:
            raise UserError(
                f"data.split leaves none of the {pairs:,} pairs for training. Change it."
            )

    @property
    def can_validate(self) -> bool:
        return bool(self._valid)

    @property
    def training_samples(self) -> int:
        return len(self._train)

    @property
    def validation_samples(self) -> int:
        train = self._job.run.train
        if train.eval_batches == "all":
            return len(self._valid)
        return min(len(self._valid), train.eval_batches * train.global_batch_size)

    def training(self, segments: Sequence[int]) -> PairOrder:
        return PairOrder(self._tokens, self._train, self._job.run.train.seed)

    def validation(self, samples: int) -> PairOrder:
        return PairOrder(self._held_out, self._valid[:samples])

    def read(self, order: PairOrder, positions: range) -> Example:
        """Validation counts each pair once, so those that fill up its last batch have no labels."""
        examples = _stack([self._architecture.pair_example(*order[p]) for p in positions])
        for key in ("tokens", "decoder_tokens"):
            _check_ids(examples[key], self._job)
        if not order.is_shuffled:
            examples["labels"][np.array(positions) >= len(order.pairs)] = IGNORED_LABEL
        return examples

    def unigram_loss(self, samples: int) -> float | None:
        if not samples:
            return None
        counted = range(2 * len(self._train))
        return _unigram_loss(self, samples, self._tokens, counted, self._architecture)


def open_corpus(job: Job) -> AnyCorpus:
    return PairCorpus(job) if job.run.corpus.pairs else Corpus(job)


def _check_ids(ids: np.ndarray, job: Job) -> None:
    for extreme in (ids.min(), ids.max()):
        if not 0 <= extreme < (job.model.vocab_size or 0):
            raise UserError(
                f"{job.token_prefix}.bin holds the id {extreme}, outside a vocabulary "
                f"of {job.model.vocab_size}. Set tokenizer to the one that made it."
            )


def _unigram_loss(
    corpus: AnyCorpus, samples: int, tokens: TokenFile, counted: range, architecture: Architecture
) -> float:
    order, wanted = corpus.validation(samples), np.zeros(architecture.vocab_size, np.int64)
    for first in range(0, samples, _SAMPLES_AT_ONCE):
        labels = corpus.read(order, range(samples)[first : first + _SAMPLES_AT_ONCE])["labels"]
        wanted += np.bincount(labels[labels != IGNORED_LABEL], minlength=len(wanted))
    shares, markers = wanted / wanted.sum(), np.unique(np.array(architecture.marker_ids, int))
    counts = 1 + count_tokens(tokens, counted, architecture.vocab_size, _UNIGRAM_TOKENS)
    # No text has the markers that a task adds. They get their true share.
    chances = (1 - shares[markers].sum()) * counts / counts.sum()
    chances[markers] = shares[markers]
    seen = wanted > 0
    return float(-shares[seen] @ np.log(chances[seen]))
