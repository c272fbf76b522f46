"""A vocabulary with its end token, read from and written to Hugging Face style folders."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import tokenizers

from snakelm.data.icetk import MODEL_FILE, IceTokenizer
from snakelm.data.pieces import OWN_PIECE_FILE, PIECE_FILES, PieceTokenizer
from snakelm.data.tokenizer_files import DEFAULT_END_TOKEN as DEFAULT_END_TOKEN
from snakelm.data.tokenizer_files import TOKENIZER_FILES as TOKENIZER_FILES
from snakelm.data.tokenizer_files import (
    no_end_token,
    read_object,
    read_text,
    write_for_transformers,
)
from snakelm.data.tokenizer_files import read_end_token as read_end_token
from snakelm.data.tokenizer_files import replace_surrogates as replace_surrogates
from snakelm.errors import UserError

# The first that a folder has is its tokenizer.
_MARKERS = (MODEL_FILE, OWN_PIECE_FILE, "tokenizer.json", "vocab.json", *PIECE_FILES)


class Tokenizer:
    """Text to ids and back. It adds no token of its own, and never truncates or pads."""

    files = TOKENIZER_FILES

    def __init__(self, backend: tokenizers.Tokenizer, end_token: str, origin: Path) -> None:
        vocabulary = backend.get_vocab()
        if end_token not in vocabulary:
            special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
            raise no_end_token(origin, end_token, special)
        self.end_token = end_token
        self.end_id: int = vocabulary[end_token]
        self.vocab_size: int = max(vocabulary.values()) + 1
        backend.add_special_tokens([end_token])
        backend.no_truncation()
        backend.no_padding()
        # A template would make transformers add tokens that the model never saw in training.
        backend.post_processor = None
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        self._backend = backend
        spelt = [vocabulary.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        self._byte_ids = [] if -1 in spelt else spelt  # of a model with byte fallback
        self._bytes = {token: byte for byte, token in enumerate(self._byte_ids)}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Read tokenizer.json, or else vocab.json and merges.txt."""
        file, config = (folder / name for name in TOKENIZER_FILES)
        vocab, merges = folder / "vocab.json", folder / "merges.txt"
        if file.is_file():
            return cls.from_json(file, read_end_token(config))
        if vocab.is_file() and merges.is_file():
            return cls.from_bpe(vocab, merges, read_end_token(config))
        raise UserError(
            f"{folder} holds no tokenizer. Put tokenizer.json there, or vocab.json and merges.txt, "
            "or a SentencePiece model as tokenizer.model."
        )

    @classmethod
    def from_json(cls, file: Path, end_token: str = DEFAULT_END_TOKEN) -> "Tokenizer":
        content = read_text(file)
        try:
            backend = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"{file} is not a tokenizer.json ({error}). A GPT-2 style vocab.json goes with "
                "its merges.txt, as tokenizer.vocab and tokenizer.merges."
            ) from None
        return cls(backend, end_token, file)

    @classmethod
    def from_bpe(cls, vocab: Path, merges: Path, end_token: str = DEFAULT_END_TOKEN) -> "Tokenizer":
        """Byte-level BPE, from files like GPT-2's."""
        ids = read_object(vocab)
        if not all(isinstance(value, int) and 0 <= value < 2**31 for value in ids.values()):
            raise UserError(f"{vocab} should map each token to its id, as GPT-2's vocab.json does.")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, _read_merges(merges, ids)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend, end_token, vocab)

    def save(self, folder: Path) -> None:
        """Write TOKENIZER_FILES, which transformers' AutoTokenizer also reads."""
        write_for_transformers(folder, self.to_json(), self.end_token)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """The content of tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """A prompt's ids. As in transformers, a special token written out is that token."""
        return self._backend.encode(replace_surrogates(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        sound: list[int] = []
        for is_bytes, run in groupby(map(int, ids), self._bytes.__contains__):
            tokens = list(run)
            sound += self._whole_characters(tokens) if is_bytes else tokens
        return self._backend.decode(sound, skip_special_tokens=False)

    def _whole_characters(self, ids: Iterable[int]) -> list[int]:
        """For one stray byte token, the library would give up every character of its run."""
        text = bytes(map(self._bytes.__getitem__, ids)).decode(errors="replace")
        return [self._byte_ids[byte] for byte in text.encode()]

    def special_ids(self) -> set[int]:
        return {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}


AnyTokenizer = Tokenizer | PieceTokenizer | IceTokenizer


def has_tokenizer(folder: Path) -> bool:
    return _marker(folder) is not None


def load_tokenizer(folder: Path) -> AnyTokenizer:
    marker = _marker(folder)
    if marker == MODEL_FILE:
        return IceTokenizer(folder / marker)
    if marker and marker.endswith(".model"):
        return PieceTokenizer(folder / marker, read_end_token(folder / TOKENIZER_FILES[1]))
    return Tokenizer.load(folder)


def open_tokenizer(path: Path) -> AnyTokenizer:
    """`path` is a tokenizer.json, a SentencePiece or icetk model, or a folder with a tokenizer."""
    if path.is_dir():
        return load_tokenizer(path)
    if path.name == "tokenizer.json" and path.exists():  # its end token is named beside it
        return Tokenizer.load(path.parent)
    if path.suffix == ".json":
        return Tokenizer.from_json(path)
    if path.name == MODEL_FILE:
        return IceTokenizer(path)
    config = path.with_name(TOKENIZER_FILES[1])
    pieces = PieceTokenizer(
        path, read_end_token(config) if path.name in _MARKERS else DEFAULT_END_TOKEN
    )
    is_icetk = pieces.end_id == 2 and pieces.vocabulary().get("<n>") == 4  # under another name
    return IceTokenizer(path) if is_icetk else pieces


def tokenizer_files(folder: Path) -> tuple[str, ...]:
    """The names of what a tokenizer's `save` put there."""
    kinds = {MODEL_FILE: IceTokenizer.files, OWN_PIECE_FILE: PieceTokenizer.files}
    return kinds.get(_marker(folder) or "", Tokenizer.files)


def _marker(folder: Path) -> str | None:
    return next((name for name in _MARKERS if (folder / name).exists()), None)


def _read_merges(path: Path, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise UserError(
                f"{path}, line {number}: {line[:40]!r} is not a merge of two tokens of the "
                "vocabulary. Give the merges file that came with it."
            )
        merges.append((left, right))
    return merges
