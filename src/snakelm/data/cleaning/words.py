"""Hashes of the words and n-grams of many documents at once, in any script.

A word is a run of letters and digits, whatever their case or width. In a script without spaces,
each character stands alone, and counts as a word or a part of one.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

WHOLE_WORD = 4  # the unit of weights
UNSPACED = {
    # Chinese characters, and Yi.
    WHOLE_WORD: re.compile(
        "[\u3005-\u3007\u3400-\u9fff\ua000-\ua48f\uf900-\ufaff\U00020000-\U0003ffff]+"
    ),
    WHOLE_WORD // 2: re.compile("[\u3040-\u30ff]+"),  # kana
    # Thai, Lao, Burmese and Khmer.
    WHOLE_WORD // 4: re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]+"),
}
_JOINS = 2 * WHOLE_WORD  # the bit above a weight: the character joins its like into a word
_WINDOW = 1 << 17  # characters, whose arrays stay in the processor's cache
_BASE = 0x9E3779B97F4A7C15
_UNSEEN = 2**32 - 1
# By code point: the folded character, above a byte for its weight. All of it would take seconds.
_CHARACTERS = np.full(0x110000, _UNSEEN, np.uint32)


class NGrams(NamedTuple):
    hashes: np.ndarray
    first_words: np.ndarray
    bounds: np.ndarray  # document i has those from bounds[i] to bounds[i + 1]


class Words(NamedTuple):
    hashes: np.ndarray
    weights: np.ndarray
    starts: np.ndarray  # in characters, as if the documents were the lines of one text
    bounds: np.ndarray  # as in `NGrams`

    @classmethod
    def of(cls, documents: Sequence[str]) -> "Words":
        windows = _words_by_window("\n".join([*documents, ""]))
        hashes, weights, starts = map(np.concatenate, zip(*windows, strict=True))
        firsts = np.cumsum([0, *(len(document) + 1 for document in documents)])
        return cls(hashes, weights, starts, starts.searchsorted(firsts))

    def ngrams(self, n: int, or_shorter: bool = False) -> NGrams:
        """With `or_shorter`, a document of fewer words has one, of them all."""
        counts = np.diff(self.bounds)
        if (self.weights == WHOLE_WORD).all():
            stops = np.arange(n, len(self.weights) + n)
        else:
            before = _sums_before(self.weights, np.int64)
            stops = before.searchsorted(before[:-1] + n * WHOLE_WORD)
        limits = self.bounds[1:].repeat(counts)
        if or_shorter:
            firsts = self.bounds[:-1][counts > 0]
            stops[firsts] = np.minimum(stops[firsts], limits[firsts])
        starts = np.flatnonzero(stops <= limits)
        hashes = _hash_spans(self.hashes, starts, stops[starts])
        return NGrams(hashes, starts, starts.searchsorted(self.bounds))


def _words_by_window(text: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    position = 0
    while position < len(text):
        characters = _folded(text[position : position + _WINDOW])
        kinds, size = characters.astype(np.uint8), len(characters)
        joins, is_first = kinds >= _JOINS, kinds > 0
        is_last, is_apart = is_first.copy(), ~(joins[1:] & joins[:-1])
        is_first[1:] &= is_apart
        is_last[:-1] &= is_apart
        starts, stops = np.flatnonzero(is_first), np.flatnonzero(is_last) + 1
        if joins[-1] and starts[-1]:  # the last word may go on in the next window
            starts, stops, size = starts[:-1], stops[:-1], int(starts[-1])
        yield _hash_spans(characters, starts, stops), kinds[starts] % _JOINS, starts + position
        position += size


def _folded(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    characters = _CHARACTERS.take(codes)
    if characters.max() < _UNSEEN:
        return characters
    for code in np.unique(codes[characters == _UNSEEN]).tolist():
        _CHARACTERS[code] = _describe(chr(code))
    return _CHARACTERS.take(codes)


def _describe(character: str) -> int:
    if unicodedata.category(character)[0] not in "LMN":
        return 0
    plain = unicodedata.normalize("NFKC", character).casefold()
    folded = plain if len(plain) == 1 else character.lower()[0]
    weights = (weight for weight, script in UNSPACED.items() if script.match(folded))
    return ord(folded) << 8 | next(weights, _JOINS | WHOLE_WORD)


def _hash_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Polynomial hashes modulo 2^64, as differences of one running sum, and then mixed."""
    powers, inverses = _usual_powers() if len(values) <= 4 * _WINDOW else _powers(len(values))
    before = _sums_before(values * powers[: len(values)], np.uint64)
    hashes = (before[stops] - before[starts]) * inverses[starts]
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(_BASE)
    return hashes ^ (hashes >> np.uint64(29))


def _sums_before(values: np.ndarray, dtype: type) -> np.ndarray:
    sums: np.ndarray = np.empty(len(values) + 1, dtype)
    sums[0] = 0
    np.cumsum(values, dtype=dtype, out=sums[1:])
    return sums


def _powers(count: int) -> list[np.ndarray]:
    return [np.full(count, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))]


@cache
def _usual_powers() -> list[np.ndarray]:
    return _powers(4 * _WINDOW)
