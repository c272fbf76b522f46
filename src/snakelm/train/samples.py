"""A job's training and validation samples. Imports no torch."""

from collections.abc import Sequence

import numpy as np

from snakelm.data.indexed import TokenFile
from snakelm.data.sampling import SampleOrder, count_tokens, split_ranges
from snakelm.errors import UserError
from snakelm.kernels import IGNORED_LABEL
from snakelm.models.architecture import Architecture, Example
from snakelm.train.job import Job

_UNIGRAM_TOKENS = 50_000_000


def stack_examples(
    architecture: Architecture, samples: np.ndarray, seed: int, positions: range
) -> Example:
    """Whatever the task draws at random follows from the seed and the sample's position."""
    pairs = zip(samples, positions, strict=True)
    examples = [architecture.example(sample, (seed, position)) for sample, position in pairs]
    return {key: np.stack([example[key] for example in examples]) for key in examples[0]}


class Corpus:
    def __init__(self, job: Job) -> None:
        self._job, self._architecture = job, job.architecture
        self._tokens = TokenFile(job.token_prefix)
        self._train, self._valid, _ = split_ranges(job.run.corpus.split_shares, len(self._tokens))
        self.training([])  # refuses a corpus that is too short

    @property
    def can_validate(self) -> bool:
        return len(self._tokens.span(self._valid)) >= self._architecture.text_length

    def training(self, segments: Sequence[int]) -> SampleOrder:
        return self._order(self._train, segments)

    def validation(self, samples: int) -> SampleOrder:
        """The same samples every time, so that the losses compare."""
        return self._order(self._valid, [samples])

    def read(self, order: SampleOrder, positions: range) -> Example:
        samples = np.stack([order[position] for position in positions])
        for extreme in (samples.min(), samples.max()):
            if not 0 <= extreme < self._architecture.vocab_size:
                raise UserError(
                    f"{self._job.token_prefix}.bin holds the id {extreme}, outside a vocabulary "
                    f"of {self._architecture.vocab_size}. Set tokenizer to the one that made it."
                )
        return stack_examples(self._architecture, samples, self._job.run.train.seed, positions)

    def unigram_loss(self, samples: int) -> float | None:
        """The validation loss of token counts from the training split, each raised by one."""
        if not samples:
            return None
        counts = 1 + count_tokens(
            self._tokens, self._train, self._architecture.vocab_size, _UNIGRAM_TOKENS
        )
        labels = self.read(self.validation(samples), range(samples))["labels"]
        labels = labels[labels != IGNORED_LABEL]
        # No text has the markers that a task adds. They get their true share.
        is_marker = np.isin(labels, self._architecture.marker_ids)
        own_share = np.bincount(labels)[labels] / len(labels)
        text_share = (1 - is_marker.mean()) * counts[labels] / counts.sum()
        chances = np.where(is_marker, own_share, text_share)
        return float(-np.log(chances).mean())

    def _order(self, sequences: range, segments: Sequence[int]) -> SampleOrder:
        length, seed = self._architecture.text_length - 1, self._job.run.train.seed
        return SampleOrder(self._tokens, sequences, length, seed, segments)
