"""How many held-out documents also occur in training, token for token."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from snakelm.config import RunConfig
from snakelm.data.tokens.indexed import TokenFile
from snakelm.data.tokens.packing import Conversations
from snakelm.data.tokens.sampling import split_corpus, split_ranges

# The most documents and tokens that are read, of all data sets together. They take seconds.
_TRAINING, _HELD_OUT = (1 << 21, 1 << 30), (1 << 17, 1 << 26)
_WINDOWS = 256
_HASHED_TOKENS = 1 << 20


class Repeated(BaseModel):
    """Of the validation or the test share."""

    documents: int
    compared: int  # fewer, if the share is very large
    in_training: int  # of those compared


class Overlap(BaseModel):
    validation: Repeated
    test: Repeated
    training_compared: float  # the part of the training documents of all data sets that was read


class _Share(NamedTuple):
    tokens: TokenFile
    bounds: range | np.ndarray  # the first sequence of each document, and the one after the last

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    def sample(self, limits: tuple[int, int], shares: int) -> Iterator[np.ndarray]:
        """All its documents, or evenly spread runs of them, if `shares` share the `limits`."""
        size = len(self.tokens.span(range(self.bounds[0], self.bounds[-1])))
        part = min(limits[0] / max(1, self.documents), limits[1] / max(1, size)) / shares
        edges = [0, self.documents]
        if part < 1:
            windows = max(1, min(_WINDOWS, int(part * self.documents)))
            edges = [number * self.documents // windows for number in range(windows + 1)]
        for first, stop in pairwise(edges):
            count = min(stop - first, max(1, int(part * (stop - first))))
            for start, end in pairwise(self.bounds[first : first + count + 1]):
                yield self.tokens.span(range(start, end))


def find_overlap(
    run: RunConfig, files: Sequence[TokenFile], held_out: TokenFile | None, sample_tokens: int
) -> list[Overlap]:
    """For each data set, with the training share of any. `sample_tokens` is `split_corpus`'s."""
    shares = [_shares(run, tokens, sample_tokens) for tokens in files]
    if held_out:
        shares[0][1] = _Share(held_out, _bounds(run, held_out))
    lengths, digests = set[int](), dict[tuple[int, int], list[bytes]]()
    for number, (_, *others) in enumerate(shares):
        for split, share in enumerate(others):
            documents = list(share.sample(_HELD_OUT, len(shares)))
            lengths |= {len(ids) for ids in documents if len(ids) > 1}  # more than an end token
            digests[number, split] = list(map(_digest, documents))
    wanted, found, read = {d for each in digests.values() for d in each}, set(), 0
    for training, *_ in shares if lengths else ():
        for ids in training.sample(_TRAINING, len(shares)):
            read += 1
            if len(ids) in lengths and (digest := _digest(ids)) in wanted:
                found.add(digest)

    def repeated(number: int, split: int) -> Repeated:
        own, total = digests[number, split], shares[number][1 + split].documents
        return Repeated(
            documents=total, compared=len(own), in_training=sum(d in found for d in own)
        )

    part = read / sum(training.documents for training, *_ in shares) if read else 1.0
    return [
        Overlap(validation=repeated(number, 0), test=repeated(number, 1), training_compared=part)
        for number in range(len(shares))
    ]


def _shares(run: RunConfig, tokens: TokenFile, sample_tokens: int) -> list[_Share]:
    """Training, validation and test."""
    if run.corpus.records:
        bounds = _bounds(run, tokens)
        splits = split_ranges(run.corpus.split_shares, len(bounds) - 1)
    else:
        tokens, train, valid, _ = split_corpus(tokens, run.corpus.split_shares, sample_tokens)
        bounds, splits = _bounds(run, tokens), [train, valid, range(valid.stop, len(tokens))]
    return [_Share(tokens, bounds[split.start : split.stop + 1]) for split in splits]


def _bounds(run: RunConfig, tokens: TokenFile) -> range | np.ndarray:
    if run.corpus.chat:
        return Conversations.of(tokens, run).firsts
    return range(0, len(tokens) + 1, 2 if run.corpus.pairs else 1)


def _digest(ids: np.ndarray) -> bytes:
    """The same for token files of any element type."""
    digest = hashlib.sha256()
    for first in range(0, len(ids), _HASHED_TOKENS):
        digest.update(ids[first : first + _HASHED_TOKENS].astype("<i4").data)
    return digest.digest()
