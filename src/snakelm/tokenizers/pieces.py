"""A SentencePiece model. The library itself encodes, so the ids are its own."""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from snakelm.core.errors import UserError
from snakelm.tokenizers.base import BaseTokenizer
from snakelm.tokenizers.files import (
    DEFAULT_END_TOKEN,
    for_transformers,
    no_end_token,
    own_settings,
    replace_surrogates,
)
from snakelm.tokenizers.piece_export import can_describe, describe_pieces, with_control_piece

PIECE_FILES = ("spiece.model", "tokenizer.model")  # as models on the hub name theirs
OWN_PIECE_FILE = "sentencepiece.model"  # unlike those, it is preferred to a tokenizer.json


def read_pieces(file: Path) -> tuple[Any, bytes]:
    """The library's processor for a model, and the model."""
    from sentencepiece import SentencePieceProcessor

    try:
        content = file.read_bytes()
        pieces = SentencePieceProcessor(model_proto=content or b"?")
        pieces.id_to_piece(list(range(len(pieces))))  # which fails for names that are not UTF-8
        is_usable = can_describe(content)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}. Check the path.") from None
    except (RuntimeError, ValueError, IndexError):
        raise UserError(
            f"{file} is no SentencePiece model. Check that it is the right file, and whole."
        ) from None
    if not is_usable:
        raise UserError(f"{file} is a word or character model. Give a unigram or BPE model.")
    return pieces, content


class PieceTokenizer(BaseTokenizer):
    """Text to ids and back. Without an end token that it has, the model's own is used."""

    def __init__(self, file: Path, end_token: str = DEFAULT_END_TOKEN) -> None:
        pieces, self._content = read_pieces(file)
        self._pieces = pieces
        self._names: list[str] = pieces.id_to_piece(list(range(len(pieces))))
        self.vocab_size = len(self._names)
        ids = self.vocabulary()
        self._markers = {name: i for name, i in ids.items() if pieces.is_control(i)}
        if end_token == DEFAULT_END_TOKEN and end_token not in ids and pieces.eos_id() >= 0:
            end_token = self._names[pieces.eos_id()]
        if end_token not in ids:
            raise no_end_token(file, end_token, list(self._markers))
        self.end_token, self.end_id = end_token, ids[end_token]
        self._markers[end_token] = self.end_id
        self._special = self._markers | {self._names[pieces.unk_id()]: pieces.unk_id()}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._written = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def contents(self) -> dict[str, bytes]:
        """The model as it came, and its translation for transformers."""
        translation = for_transformers(self.to_json(), own_settings(self.end_token))
        return {OWN_PIECE_FILE: self._content, **translation}

    def vocabulary(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._names)}

    def scores(self) -> dict[str, float]:
        return {name: self._pieces.get_score(number) for number, name in enumerate(self._names)}

    def to_json(self) -> str:
        """The content of tokenizer.json."""
        return describe_pieces(self._content, list(self._special))

    def encode(self, text: str) -> list[int]:
        """A prompt's ids. As in transformers, a special token written out is that token."""
        ids: list[int] = []
        for part in self._written.split(replace_surrogates(text)):
            ids += [self._special[part]] if part in self._special else self._pieces.encode(part)
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Documents' ids."""
        return self._for_documents.encode([replace_surrogates(text) for text in texts])

    @cached_property
    def _for_documents(self) -> Any:
        """The library finds an end token that is a user-defined or ordinary piece in any text."""
        pieces, name = self._pieces, self.end_token
        if len(name) == 1 or pieces.decode([self.end_id]) != name or pieces.is_unknown(self.end_id):
            return pieces
        return type(pieces)(model_proto=with_control_piece(self._content, name))

    def decode(self, ids: Iterable[int]) -> str:
        """The library would leave special tokens out, and refuse an id beyond its last."""
        known = (i for i in map(int, ids) if i < self.vocab_size)
        markers = set(self._markers.values())
        return "".join(
            "".join(self._names[i] for i in run) if is_marker else self._pieces.decode(list(run))
            for is_marker, run in groupby(known, markers.__contains__)
        )

    def special_ids(self) -> set[int]:
        return set(self._special.values())
