"""Encoding documents in bulk: gigatoken where it is known to be exact, `tokenizers` elsewhere.

In a document, a special token written out is ordinary text, as in Megatron. With a tokenizer of
GPT-2's kind, the two may split words differently beside letters that one is too old to know.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cached_property
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import orjson
import tokenizers

from snakelm.tokenizers.icetk import IceTokenizer
from snakelm.tokenizers.marks import MarkedTokenizer
from snakelm.tokenizers.pieces import PieceTokenizer
from snakelm.tokenizers.tokenizer import AnyTokenizer, Tokenizer

# gigatoken remembers every word that it has met, so it starts afresh after this many characters.
_CACHE_LIFETIME = 1 << 28
# Without spaces a word is a whole clause, which seldom repeats. Such scripts lie beyond ASCII.
_WEIGHT_OF_FURTHER_BYTES = 8

# It waits for a batch's ids and lengths, and also gives its texts' bytes as UTF-8.
Pending = Callable[[], tuple[np.ndarray, np.ndarray, int]]


class Encoder(ABC):
    name: str
    batch_characters: int  # how much text to pass at once

    @abstractmethod
    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, one after another, and how many each has."""

    def begin(self, texts: list[str], background: Executor) -> Pending:
        """Encode them in a `background` of one thread."""
        future = background.submit(self.encode, texts)
        size = sum(len(text.encode()) for text in texts)
        return lambda: (*future.result(), size)


def choose_encoder(tokenizer: AnyTokenizer) -> tuple[Encoder, str | None]:
    """The fastest exact encoder, and why that is not gigatoken, if it is not."""
    if not isinstance(tokenizer, Tokenizer):
        return PieceEncoder(tokenizer), None
    try:
        return FastEncoder(tokenizer), None
    except ImportError:
        return ReferenceEncoder(tokenizer), "gigatoken is not installed"
    except ValueError as reason:
        return ReferenceEncoder(tokenizer), str(reason)


class ReferenceEncoder(Encoder):
    name = "tokenizers"
    batch_characters = 1 << 20  # it takes about 100 bytes of memory for each

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizers.Tokenizer.from_buffer(
            orjson.dumps(describe_for_documents(tokenizer))
        )
        self._backend.encode_special_tokens = True

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return _flatten(rows)


class PieceEncoder(Encoder):
    name = "sentencepiece"
    batch_characters = 1 << 20

    def __init__(self, tokenizer: IceTokenizer | PieceTokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        return _flatten(self._tokenizer.encode_batch(texts))


def _flatten(rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows], np.int64)
    return np.fromiter(chain.from_iterable(rows), np.uint32), lengths


class FastEncoder(Encoder):
    """Raises ValueError for a tokenizer that gigatoken cannot run."""

    name = "gigatoken"
    batch_characters = 1 << 23

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._marked = MarkedTokenizer(describe_for_documents(tokenizer))
        self._start_afresh()

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        with ThreadPoolExecutor(1) as background:
            return self.begin(texts, background)()[:2]

    def begin(self, texts: list[str], background: Executor) -> Pending:
        """What needs the GIL stays in this thread, or gigatoken's threads would wait for it."""
        encoded = [text.encode() for text in texts]
        characters, size = sum(map(len, texts)), sum(map(len, encoded))
        burden = characters + _WEIGHT_OF_FURTHER_BYTES * (size - characters)
        future = background.submit(self._encode_joined, self._marked.join(texts, encoded), burden)

        def finish() -> tuple[np.ndarray, np.ndarray, int]:
            ids, lengths, falls_back = self._marked.split(future.result())
            if falls_back.any():
                ids, lengths = self._with_fallback(texts, ids, lengths, falls_back)
            return ids, lengths, size

        return finish

    def _encode_joined(self, text: bytes, burden: int) -> np.ndarray:
        import gigatoken

        if self._characters > _CACHE_LIFETIME:
            del self._backend  # so that two are never held at once
            self._start_afresh()
        self._characters += burden
        # Its other ways to encode on several threads import awkward, which takes as long as 40 MB.
        return self._backend.encode_batch_padded(gigatoken.BytesSource(text), pad_id=0)[0].ravel()

    def _with_fallback(
        self, texts: list[str], ids: np.ndarray, lengths: np.ndarray, chosen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """With the ids of `tokenizers` for the chosen texts."""
        again = list(compress(texts, chosen))
        batches = np.cumsum(list(map(len, again))) // ReferenceEncoder.batch_characters
        bounds = [0, *(np.flatnonzero(np.diff(batches)) + 1).tolist(), len(again)]
        parts = [self._reference.encode(again[start:stop]) for start, stop in pairwise(bounds)]
        kept = ids[~chosen.repeat(lengths)]
        their_ids, lengths[chosen] = map(np.concatenate, zip(*parts, strict=True))
        is_theirs = chosen.repeat(lengths)
        ids = np.empty(len(is_theirs), ids.dtype)
        ids[is_theirs], ids[~is_theirs] = their_ids, kept
        return ids, lengths

    @cached_property
    def _reference(self) -> ReferenceEncoder:
        return ReferenceEncoder(self._tokenizer)

    def _start_afresh(self) -> None:
        import gigatoken

        self._backend = gigatoken.Tokenizer.from_json(self._marked.json)
        self._characters = 0


def describe_for_documents(tokenizer: Tokenizer) -> dict[str, Any]:
    """A tokenizer.json, to be run with `encode_special_tokens`. Every token keeps its id.

    To keep a special token's name from becoming that token, it is not enough to stop looking for
    added tokens. A vocabulary may hold it as a unigram piece or a word, or reach it by merges.
    """
    description = orjson.loads(tokenizer.to_json())
    model, special = description["model"], tokenizer.special_ids()
    hidden = tokenizer.special_names()
    masks = {name: f"\uffff{number}\uffff" for number, name in enumerate(hidden)}
    if model["type"] == "BPE":
        _drop_merges(model, masks)
        if not model.get("ignore_merges"):  # only then is a whole word looked up
            masks = {}
    if masks:
        _rename(model, masks)
    for token in description["added_tokens"]:
        if token["id"] in special:
            content = masks.get(token["content"], token["content"])
            token.update(content=content, special=True, normalized=False)
    return description


def _drop_merges(model: dict[str, Any], names: Mapping[str, str]) -> None:
    ids, prefix = model["vocab"], model.get("continuing_subword_prefix") or ""
    halves = {
        (name[:cut], prefix + name[cut:])
        for name in names
        for cut in range(1, len(name))
        if name[:cut] in ids and prefix + name[cut:] in ids
    }
    if halves:
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if (left, right) not in halves and left not in names and right not in names
        ]


def _rename(model: dict[str, Any], masks: Mapping[str, str]) -> None:
    if model["type"] == "Unigram":
        model["vocab"] = [(masks.get(piece, piece), score) for piece, score in model["vocab"]]
        return
    model["vocab"] = {masks.get(word, word): number for word, number in model["vocab"].items()}
    model["unk_token"] = masks.get(model["unk_token"], model["unk_token"])
