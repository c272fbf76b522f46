"""A SentencePiece model. The library itself encodes, so the ids are its own."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from snakelm.data.piece_export import can_describe, describe_pieces
from snakelm.data.tokenizer_files import (
    DEFAULT_END_TOKEN,
    TOKENIZER_FILES,
    no_end_token,
    replace_surrogates,
    write_for_transformers,
)
from snakelm.errors import UserError
from snakelm.files import atomic_file

PIECE_FILES = ("spiece.model", "tokenizer.model")  # as models on the hub name theirs
OWN_PIECE_FILE = "sentencepiece.model"  # unlike those, it is preferred to a tokenizer.json


class PieceTokenizer:
    """Text to ids and back. Without an end token that it has, the model's own is used."""

    files = (OWN_PIECE_FILE, *TOKENIZER_FILES)

    def __init__(self, file: Path, end_token: str = DEFAULT_END_TOKEN) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._content = file.read_bytes()
            self._pieces = pieces = SentencePieceProcessor(model_proto=self._content or b"?")
            self._names: list[str] = pieces.id_to_piece(list(range(len(pieces))))
            is_usable = can_describe(self._content)
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}. Check the path.") from None
        except (RuntimeError, ValueError, IndexError):
            raise UserError(
                f"{file} is no SentencePiece model. Check that it is the right file, and whole."
            ) from None
        if not is_usable:
            raise UserError(f"{file} is a word or character model. Give a unigram or BPE model.")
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

    def save(self, folder: Path) -> None:
        """The model as it came, and its translation for transformers."""
        with atomic_file(folder / OWN_PIECE_FILE) as scratch:
            scratch.write_bytes(self._content)
        write_for_transformers(folder, self.to_json(), self.end_token)

    def vocabulary(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._names)}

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
        return self._pieces.encode([replace_surrogates(text) for text in texts])

    def decode(self, ids: Iterable[int]) -> str:
        """The library would leave special tokens out, and refuse an id beyond its last."""
        known, markers = (
            (i for i in map(int, ids) if i < self.vocab_size),
            {*self._markers.values()},
        )
        return "".join(
            "".join(self._names[i] for i in run) if is_marker else self._pieces.decode(list(run))
            for is_marker, run in groupby(known, markers.__contains__)
        )

    def special_ids(self) -> set[int]:
        return set(self._special.values())
