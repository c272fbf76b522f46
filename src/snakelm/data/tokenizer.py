"""A vocabulary with its end token, read from and written to Hugging Face style folders."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from snakelm.data.icetk import MODEL_FILE, IceTokenizer
from snakelm.errors import UserError
from snakelm.files import write_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
DEFAULT_END_TOKEN = "<|endoftext|>"
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Text to ids and back. It adds no token of its own, and never truncates or pads."""

    files = TOKENIZER_FILES

    def __init__(self, backend: tokenizers.Tokenizer, end_token: str, origin: Path) -> None:
        vocabulary = backend.get_vocab()
        if end_token not in vocabulary:
            special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
            raise UserError(
                f"{origin} has no token {end_token}. Set tokenizer.end_token to the one that ends "
                "a document" + (f", such as {' or '.join(special[:5])}." if special else ".")
            )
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
            f"{folder} holds no tokenizer. Put tokenizer.json there, or vocab.json and merges.txt."
        )

    @classmethod
    def from_json(cls, file: Path, end_token: str = DEFAULT_END_TOKEN) -> "Tokenizer":
        content = _read_text(file)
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
        ids = _read_object(vocab)
        if not all(isinstance(value, int) and 0 <= value < 2**31 for value in ids.values()):
            raise UserError(f"{vocab} should map each token to its id, as GPT-2's vocab.json does.")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, _read_merges(merges, ids)))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        return cls(backend, end_token, vocab)

    def save(self, folder: Path) -> None:
        """Write TOKENIZER_FILES, which transformers' AutoTokenizer also reads."""
        config = {
            # GPT-2's own class would rebuild the tokenizer, and lose what a user's has besides.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.end_token,
            "eos_token": self.end_token,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        contents = self.to_json(), json.dumps(config, indent=2) + "\n"
        for name, content in zip(TOKENIZER_FILES, contents, strict=True):
            write_text(folder / name, content)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """The content of tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """A prompt's ids. As in transformers, a special token written out is that token."""
        return self._backend.encode(replace_surrogates(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def special_ids(self) -> set[int]:
        return {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}


AnyTokenizer = Tokenizer | IceTokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MODEL_FILE, "tokenizer.json", "vocab.json"))


def load_tokenizer(folder: Path) -> AnyTokenizer:
    icetk = folder / MODEL_FILE
    return IceTokenizer(icetk) if icetk.exists() else Tokenizer.load(folder)


def open_tokenizer(path: Path) -> AnyTokenizer:
    """`path` is icetk's ice_text.model, a tokenizer.json, or a folder with a tokenizer."""
    if path.is_dir():
        return load_tokenizer(path)
    if path.name == "tokenizer.json" and path.exists():  # its end token is named beside it
        return Tokenizer.load(path.parent)
    return Tokenizer.from_json(path) if path.suffix == ".json" else IceTokenizer(path)


def tokenizer_files(folder: Path) -> tuple[str, ...]:
    """The names of what a tokenizer's `save` put there."""
    return (IceTokenizer if (folder / MODEL_FILE).exists() else Tokenizer).files


def replace_surrogates(text: str) -> str:
    """Half of a UTF-16 pair has no UTF-8 form, so it becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def read_end_token(config: Path) -> str:
    token = _read_object(config).get("eos_token") if config.is_file() else None
    if isinstance(token, dict):  # as older transformers wrote it
        token = token.get("content")
    return str(token or DEFAULT_END_TOKEN)


def _read_merges(path: Path, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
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


def _read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not JSON ({error.msg}). Check that this is the right "
            "file, and whole."
        ) from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold a JSON object. Check that this is the right file.")
    return values


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Check that this is the right file.") from None
