"""A byte-level BPE tokenizer as gigatoken can run it, with marks for what gigatoken lacks.

A mark is an added token with an id beyond the vocabulary. Words end at one as at the end of a text,
so a whole batch is one text. Some marks say that `tokenizers` must encode their document.
"""

import secrets
import sys
import unicodedata
from enum import IntEnum
from itertools import count
from typing import Any

import numpy as np
import orjson
from tokenizers import Regex, pre_tokenizers

from snakelm.tokenizers.classes import LLAMA3_WORDS, QWEN_WORDS

_DIGITS = {"type": "Digits", "individual_digits": True}
_SPLITS = [
    {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    for words in (QWEN_WORDS, LLAMA3_WORDS)
]
_MARK_START = "\x7f"
_PLAIN, _UNSEEN = -1, -2  # in place of a character's mark


class Mark(IntEnum):
    END = 0  # of a document
    CUT = 1  # around a digit that stands alone
    FALLBACK = 2  # and all above: missing bytes and added tokens


class MarkedTokenizer:
    """Raises ValueError, with the reason, for a tokenizer that gigatoken cannot run."""

    def __init__(self, description: dict[str, Any]) -> None:
        model, normalizer = description["model"], description["normalizer"]
        options = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        if model["type"] != "BPE" or any(model.get(option) for option in options):
            raise ValueError("this tokenizer has a model other than plain BPE")
        if normalizer not in (None, {"type": "NFC"}):
            raise ValueError("this tokenizer has a normalizer other than NFC")
        self._composes = normalizer is not None
        splitter, self._cuts_digits = _splitting(description["pre_tokenizer"])
        added = [token["content"] for token in description["added_tokens"] if not token["special"]]
        if not all(text.isascii() and _MARK_START not in text for text in added):
            raise ValueError("this tokenizer has added tokens beyond ASCII")

        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        ids, merges = _byte_level_part(model, alphabet)
        self._first = max(ids.values(), default=0) + 1
        self._marks = [f"{_MARK_START}{secrets.token_hex(12)}".encode() for _ in Mark]
        spare = count(self._first)
        tokens = {text: next(spare) for text in (*map(bytes.decode, self._marks), *added)}
        missing = {byte: next(spare) for byte in alphabet - ids.keys()}
        ids = ids | missing
        if self._cuts_digits:  # as added tokens, the common ones stand alone without any cuts
            tokens = {digit: ids[digit] for digit in "0123456789"} | tokens
        self.json = orjson.dumps(
            {
                "model": model | {"vocab": ids, "merges": merges},
                "pre_tokenizer": splitter,
                "added_tokens": [{"id": n, "content": text} for text, n in tokens.items()],
            }
        )
        # Token files of GPT-2's kind follow gigatoken's release of Unicode, and must not change.
        extras = normalizer, added, missing, model.get("ignore_merges")
        self._is_gpt2_kind = description["pre_tokenizer"]["type"] == "ByteLevel" and not any(extras)
        self._mark_of = np.full(sys.maxunicode + 1, _UNSEEN, np.int8)

    def join(self, texts: list[str], encoded: list[bytes]) -> bytes:
        """The documents as one text. `encoded` is their UTF-8."""
        if self._composes:  # the libraries know different characters, but agree on text in NFC
            encoded = [
                content if unicodedata.is_normalized("NFC", text) else self._marks[Mark.FALLBACK]
                for text, content in zip(texts, encoded, strict=True)
            ]
        joined = self._marks[Mark.END].join([*encoded, b""])
        return joined if self._is_gpt2_kind else self._mark_characters(joined)

    def split(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A joined text's ids without marks, each document's length, and which must fall back."""
        is_token = ids < self._first
        places = np.flatnonzero(~is_token)
        marks = ids[places] - self._first
        is_end = marks == Mark.END
        ends = (places - np.arange(len(places)))[is_end]
        falls_back = np.zeros(len(ends), bool)
        falls_back[is_end.cumsum()[marks >= Mark.FALLBACK]] = True
        return ids[is_token], np.diff(ends, prepend=0), falls_back

    def _mark_characters(self, text: bytes) -> bytes:
        """Only those beyond ASCII can need it. `tokenizers` is asked once about each."""
        raw = np.frombuffer(text, np.uint8)
        points = np.frombuffer(raw[raw >= 0x80].tobytes().decode().encode("utf-32-le"), "<u4")
        if len(new := np.unique(points[self._mark_of[points] == _UNSEEN])):
            self._mark_of[new] = _PLAIN
            if self._cuts_digits:
                self._mark_of[_isolated(pre_tokenizers.Digits(True), new)] = Mark.CUT
            # gigatoken may know as a letter what `tokenizers` has never heard of.
            unassigned = pre_tokenizers.Split(Regex(r"\p{Cn}"), "isolated")
            self._mark_of[_isolated(unassigned, new)] = Mark.FALLBACK
        if not len(marked := np.flatnonzero(self._mark_of[points] != _PLAIN)):
            return text
        starts, done = np.flatnonzero(raw >= 0xC0)[marked], 0
        pieces: list[bytes] = []
        for start, point in zip(starts.tolist(), points[marked].tolist(), strict=True):
            mark, character = self._marks[self._mark_of[point]], chr(point).encode()
            pieces += text[done:start], mark, character, mark
            done = start + len(character)
        return b"".join([*pieces, text[done:]])


def _splitting(splitter: dict[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """The pre-tokenizer that gigatoken gets, and whether digits are set apart before that."""
    splitter = splitter or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") == "ByteLevel" and not last["add_prefix_space"]:
        if last["use_regex"] and before in ([], [_DIGITS]):
            return last, bool(before)
        if not last["use_regex"] and len(before) == 1 and before[0] in _SPLITS:
            return splitter, False
    raise ValueError("this tokenizer has its own way of splitting words")


def _byte_level_part(
    model: dict[str, Any], alphabet: set[str]
) -> tuple[dict[str, int], list[list[str]]]:
    """The tokens and merges that a word can reach. gigatoken would take the others for bytes."""
    ids, merges = model["vocab"], model["merges"]
    if not alphabet.issuperset("".join(ids)):
        ids = {token: number for token, number in ids.items() if alphabet.issuperset(token)}
        merges = [pair for pair in merges if "".join(pair) in ids]
    # gigatoken ranks merges by their result. Of those for one token, only one can ever apply.
    made = [ids[left + right] for left, right in merges]
    if made != sorted(made):
        raise ValueError("this tokenizer has ids that do not follow the order of its merges")
    return ids, merges


def _isolated(splitter: pre_tokenizers.PreTokenizer, points: np.ndarray) -> list[int]:
    """The code points that it sets apart from their neighbours."""
    text = "".join(f"..{chr(point)}" for point in points.tolist())
    return [ord(piece) for piece, _ in splitter.pre_tokenize_str(f"{text}..") if len(piece) == 1]
