"""Which documents are copies of earlier ones: by their digests, or by MinHash with LSH."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from snakelm.core.errors import UserError
from snakelm.data.cleaning.words import Words

DIGEST = np.dtype(("<u8", 2))
_HASHES = 128
SIGNATURE = np.dtype(("<u2", _HASHES))  # two different values agree by chance once in 65,536
NO_ORIGINAL = -1
_SHINGLE_WORDS = 5
_ALGORITHM, _SEED = 2, 1  # rensa's. Another of either gives other signatures
_CANDIDATE_SHARE = 0.95  # of pairs that are just similar enough, at least so many share a band
_CHUNK = 1 << 14  # documents


def minhash_library() -> Any:
    try:
        from rensa import RMinHash
    except ImportError:
        RMinHash = None
    if getattr(RMinHash, "ALGORITHM_VERSION", None) != _ALGORITHM:
        raise UserError(
            "finding near duplicates needs rensa 0.5, whose wheels need glibc 2.28. Run "
            "`pip install 'rensa==0.5.*'` for the Python of the steps, or set dedup to exact."
        )
    return RMinHash


def digests_of(documents: Sequence[str]) -> np.ndarray:
    each = (hashlib.sha256(text.encode()).digest()[: DIGEST.itemsize] for text in documents)
    return np.frombuffer(b"".join(each), DIGEST)


def signatures_of(words: Words) -> np.ndarray:
    shingles = words.ngrams(_SHINGLE_WORDS, or_shorter=True)
    matrix = minhash_library().digest_matrix_from_flat_token_hashes(
        shingles.hashes, shingles.bounds.tolist(), _HASHES, _SEED
    )
    # A minimum's own high bits are mostly zero.
    return np.array(matrix.to_rows(), np.uint32) * np.uint32(0x9E3779B1) >> np.uint32(16)


def exact_originals(digests: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For each document, an earlier one that it copies. Only those in `numbers` take part."""
    originals = np.full(len(digests), NO_ORIGINAL)
    _match(numbers, digests[numbers, 0], lambda a, b: digests[a, 1] == digests[b, 1], originals)
    return originals


def near_originals(signatures: np.ndarray, numbers: np.ndarray, similarity: float) -> np.ndarray:
    """Likewise. Documents that agree in a band are candidates, and their signatures decide."""

    def are_alike(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        return (signatures[ones] == signatures[others]).sum(1) >= similarity * _HASHES

    originals, rows = np.full(len(signatures), NO_ORIGINAL), _band_rows(similarity)
    keys = np.empty(len(numbers), np.uint64)
    factors = np.full(rows, 0x9E3779B97F4A7C15, np.uint64).cumprod()
    for first in range(0, _HASHES - rows + 1, rows):
        for chunk in _chunks(len(numbers)):
            keys[chunk] = signatures[numbers[chunk], first : first + rows] @ factors
        _match(numbers, keys, are_alike, originals)
    return originals


def _band_rows(similarity: float) -> int:
    """The widest bands that will do, since those give the fewest false candidates."""
    return max(
        rows
        for rows in range(1, _HASHES + 1)
        if 1 - (1 - similarity**rows) ** (_HASHES // rows) >= _CANDIDATE_SHARE
    )


def _match(
    numbers: np.ndarray,
    keys: np.ndarray,
    are_alike: Callable[[np.ndarray, np.ndarray], np.ndarray],
    originals: np.ndarray,
) -> None:
    """Each document meets the first with its key and the one before it. All pairs are too many."""
    order = keys.argsort(kind="stable")
    keys = keys[order]
    followers = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    for chunk in _chunks(len(followers)):
        places = followers[chunk]
        for earlier in (keys.searchsorted(keys[places]), places - 1):
            copies, others = numbers[order[places]], numbers[order[earlier]]
            is_open = originals[copies] == NO_ORIGINAL
            copies, others = copies[is_open], others[is_open]
            is_copy = are_alike(copies, others)
            originals[copies[is_copy]] = others[is_copy]


def _chunks(count: int) -> Iterator[slice]:
    return (slice(first, first + _CHUNK) for first in range(0, count, _CHUNK))
