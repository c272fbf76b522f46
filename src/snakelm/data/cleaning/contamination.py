"""Which documents share a 13-gram with an evaluation, as GPT-3 and Gopher looked for them."""

from collections.abc import Iterable

import numpy as np

from snakelm.data.cleaning.words import Words
from snakelm.data.tokens.corpus import in_batches

_WORDS = 13
_BATCH_CHARACTERS = 1 << 18
_FILTER_BITS = 26


class EvaluationIndex:
    """The 13-grams of several evaluations, each of which is a number of texts."""

    def __init__(self, evaluations: Iterable[Iterable[str]]) -> None:
        each = list(map(_distinct_ngrams, evaluations))
        self._hashes, firsts = np.unique(np.concatenate(each), return_index=True)
        self._owners = np.arange(len(each), dtype=np.uint16).repeat(list(map(len, each)))[firsts]
        # One look-up here spares nearly all of a corpus's n-grams a binary search.
        bits = min(_FILTER_BITS, len(self._hashes).bit_length() + 5)
        self._shift, self._may_have = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._may_have[self._hashes >> self._shift] = True

    def find(self, words: Words) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents that have one; and of the first in each, its evaluation and its start."""
        ngrams = words.ngrams(_WORDS)
        found = np.flatnonzero(self._may_have[ngrams.hashes >> self._shift])
        places = self._hashes.searchsorted(ngrams.hashes[found]).clip(max=len(self._hashes) - 1)
        is_there = self._hashes[places] == ngrams.hashes[found]
        found, places = found[is_there], places[is_there]
        documents = ngrams.bounds.searchsorted(found, "right") - 1
        documents, firsts = np.unique(documents, return_index=True)
        starts = words.starts[ngrams.first_words[found[firsts]]]
        return documents, self._owners[places[firsts]], starts


def _distinct_ngrams(texts: Iterable[str]) -> np.ndarray:
    each = (Words.of(batch).ngrams(_WORDS).hashes for batch in in_batches(texts, _BATCH_CHARACTERS))
    return np.unique(np.concatenate([np.empty(0, np.uint64), *each]))
