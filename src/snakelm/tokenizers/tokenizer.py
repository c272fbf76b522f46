"""A tokenizer.json with its settings, and opening a tokenizer of any kind."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import tokenizers

from snakelm.core.errors import UserError
from snakelm.tokenizers.base import BaseTokenizer, Template
from snakelm.tokenizers.classes import CLASSES, byte_level
from snakelm.tokenizers.files import (
    CONFIG_FILE,
    DEFAULT_END_TOKEN,
    END_KEY,
    JSON_FILE,
    TOKENIZER_FILES,
    for_transformers,
    no_end_token,
    own_settings,
    parse_description,
    read_bpe,
    read_optional,
    read_text,
    replace_surrogates,
)
from snakelm.tokenizers.icetk import MODEL_FILE, IceTokenizer
from snakelm.tokenizers.pieces import OWN_PIECE_FILE, PieceTokenizer
from snakelm.tokenizers.pretrained import VOCABULARY_FILES, read_pretrained
from snakelm.tokenizers.settings import read_settings

# Any of these shows that a folder is meant to have a tokenizer. The last three are not read.
_MARKERS = (
    *(MODEL_FILE, OWN_PIECE_FILE, *VOCABULARY_FILES),
    *("sentencepiece.bpe.model", "tekken.json", "tiktoken.model"),
)
_MAX_LENGTH = "model_max_length"
_CLEAN_UP = "clean_up_tokenization_spaces"
_CLEAN_UP_BPE = f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output"
# Each loses its spaces, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = {character for phrase in _SPACED for character in phrase[:-1]}


class Tokenizer(BaseTokenizer):
    """Text to ids and back. It never truncates or pads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_token: str | None,
        origin: Path,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`settings` are those of tokenizer_config.json, if the vocabulary came with any."""
        self._backend, self._origin, self._end_token = backend, origin, end_token
        vocabulary = backend.get_vocab()
        if end_token is not None and end_token not in vocabulary:
            raise self._lacks(end_token)
        self.has_end = end_token is not None
        self.vocab_size: int = max(vocabulary.values()) + 1
        if settings is None:
            settings = own_settings(self.end_token)
            backend.add_special_tokens([end_token])
        self._settings = dict(settings)
        if end_token != settings.get("eos_token"):
            self._settings[END_KEY] = end_token
        backend.no_truncation()
        backend.no_padding()
        if is_bpe := isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        self.template = _template_of(backend, origin)
        self._cleans_up = settings.get(_CLEAN_UP) and (not is_bpe or settings.get(_CLEAN_UP_BPE))
        spelt = [vocabulary.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        self._byte_ids = [] if -1 in spelt else spelt  # of a model with byte fallback
        self._bytes = {token: byte for byte, token in enumerate(self._byte_ids)}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Of a folder whose tokenizer is known to be of this kind."""
        tokenizer = _read_folder(folder)
        assert isinstance(tokenizer, Tokenizer)
        return tokenizer

    @classmethod
    def from_json(cls, file: Path, end_token: str = DEFAULT_END_TOKEN) -> "Tokenizer":
        """That file as it is, whatever lies beside it."""
        return cls(parse_description(read_text(file), file), end_token, file)

    @classmethod
    def from_bpe(cls, vocab: Path, merges: Path, end_token: str = DEFAULT_END_TOKEN) -> "Tokenizer":
        """Byte-level BPE, from files like GPT-2's."""
        return cls(byte_level(read_bpe(vocab, merges)), end_token, vocab)

    @property
    def end_token(self) -> str:
        if self._end_token is None:
            raise UserError(
                f"{self._origin} names no token that ends a document. Set eos_token in its "
                f"{CONFIG_FILE}, or name the tokenizer by its files, with tokenizer.end_token."
            )
        return self._end_token

    @property
    def end_id(self) -> int:
        return cast(int, self._backend.token_to_id(self.end_token))

    def without_template(self) -> "Tokenizer":
        """For a model that is trained here from the start, and so never sees the template's ids."""
        if self.template == Template():
            return self
        backend = copy.deepcopy(self._backend)
        backend.post_processor = None
        return Tokenizer(backend, self._end_token, self._origin, self._settings)

    @property
    def chat_template(self) -> str | None:
        """Of several, the one that transformers takes for a conversation without tools."""
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
        found = found.get("default") if isinstance(found, dict) else found
        return found if isinstance(found, str) and found else None

    def with_chat_template(self, template: str) -> "Tokenizer":
        if template == self.chat_template:
            return self
        settings = self._settings | {"chat_template": template}
        return Tokenizer(self._backend, self._end_token, self._origin, settings)

    @property
    def max_length(self) -> float | None:
        """Where transformers cuts a text. snakelm only passes it on."""
        found = self._settings.get(_MAX_LENGTH)
        return found if isinstance(found, int | float) else None

    def for_context(self, length: float) -> "Tokenizer":
        """With a `max_length` of at least this, or still with none."""
        if self.max_length is None or self.max_length >= length:
            return self
        settings = self._settings | {_MAX_LENGTH: length}
        return Tokenizer(self._backend, self._end_token, self._origin, settings)

    def named_tokens(self) -> dict[str, str]:
        """By role, such as `eos_token`."""
        named = self._settings.items()
        return {
            key: name for key, name in named if key.endswith("_token") and isinstance(name, str)
        }

    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self._backend.get_added_tokens_decoder()

    def contents(self) -> dict[str, bytes]:
        return for_transformers(self.to_json(), self._settings)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """The content of tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """As in transformers, a special token written out is that token, unless they are split."""
        # Set here, since it is lost on the way to another process.
        self._backend.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        return self._backend.encode(replace_surrogates(text), add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        text: str = self._backend.decode(list(map(int, ids)), skip_special_tokens=False)
        for phrase in _SPACED if self._cleans_up else ():
            text = text.replace(phrase, phrase.strip())
        return text

    def spell(self, ids: Iterable[int]) -> str:
        sound: list[int] = []
        for is_bytes, run in groupby(map(int, ids), self._bytes.__contains__):
            tokens = list(run)
            sound += self._whole_characters(tokens) if is_bytes else tokens
        return self._backend.decode(sound, skip_special_tokens=False)

    def settled(self, ids: Sequence[int]) -> Sequence[int]:
        def may_change(token: int) -> bool:
            if token in self._bytes or self._backend.id_to_token(token) is None:
                return True
            return bool(self._cleans_up) and (self.spell([token]) or " ")[-1] in _UNFINISHED

        stop = len(ids)
        while stop and may_change(ids[stop - 1]):
            stop -= 1
        return ids[:stop]

    def special_ids(self) -> set[int]:
        added = self.added_tokens()
        named = [*self.named_tokens().values(), self._end_token]
        named += self._settings.get("additional_special_tokens", ())
        ids = (self._backend.token_to_id(name) for name in named if isinstance(name, str))
        flagged = {number for number, token in added.items() if token.special}
        return flagged | {number for number in ids if number is not None}

    def special_names(self) -> list[str]:
        """Of the special tokens that stand for no text, as a full stop or a line break does."""
        names = (self._backend.id_to_token(number) or "" for number in self.special_ids())
        decoder = self._backend.decoder or tokenizers.decoders.Fuse()
        return sorted(name for name in names if len(name) > 1 and decoder.decode([name]) == name)

    def _whole_characters(self, ids: Iterable[int]) -> list[int]:
        """For one stray byte token, the library gives up every character of its run."""
        text = bytes(map(self._bytes.__getitem__, ids)).decode(errors="replace")
        return [self._byte_ids[byte] for byte in text.encode()]

    def _lacks(self, end_token: str) -> UserError:
        added = self._backend.get_added_tokens_decoder().values()
        return no_end_token(self._origin, end_token, [t.content for t in added if t.special])


AnyTokenizer = Tokenizer | PieceTokenizer | IceTokenizer


def has_tokenizer(folder: Path) -> bool:
    """Also if it is one that we refuse, such as ByT5's, whose class needs no vocabulary."""
    if any((folder / name).exists() for name in _MARKERS):
        return True
    name = read_optional(folder / CONFIG_FILE).get("tokenizer_class")
    return bool(name) and str(name).removesuffix("Fast") not in CLASSES


def has_foreign_tokenizer(folder: Path) -> bool:
    """Whether we read just what transformers does. Of our SentencePiece files, we read another."""
    return has_tokenizer(folder) and tokenizer_files(folder) == TOKENIZER_FILES


def load_tokenizer(folder: Path, end_token: str | None = None) -> AnyTokenizer:
    """One that we saved, or else the one that transformers makes of the folder.

    `end_token` takes the place of the one that the folder names.
    """
    if (folder / MODEL_FILE).exists():
        return IceTokenizer(folder / MODEL_FILE)
    if (folder / OWN_PIECE_FILE).exists():
        named = end_token or read_settings(folder).kept().get("eos_token", DEFAULT_END_TOKEN)
        return PieceTokenizer(folder / OWN_PIECE_FILE, named)
    return _read_folder(folder, end_token=end_token)


def open_tokenizer(path: Path) -> AnyTokenizer:
    """A folder, or a file. One with a name that transformers knows is read with those beside it."""
    if path.is_dir():
        return load_tokenizer(path)
    if path.name == MODEL_FILE:
        return IceTokenizer(path)
    if path.name == OWN_PIECE_FILE and path.exists():
        return load_tokenizer(path.parent)
    if path.name in VOCABULARY_FILES and path.exists():
        tokenizer = _read_folder(path.parent, path.name)
    else:
        tokenizer = Tokenizer.from_json(path) if path.suffix == ".json" else PieceTokenizer(path)
    ends_as_icetk = isinstance(tokenizer, PieceTokenizer) and tokenizer.end_id == 2
    is_icetk = ends_as_icetk and tokenizer.vocabulary().get("<n>") == 4  # under another name
    return IceTokenizer(path) if is_icetk else tokenizer


def without_template(tokenizer: AnyTokenizer) -> AnyTokenizer:
    return tokenizer.without_template() if isinstance(tokenizer, Tokenizer) else tokenizer


def tokenizer_files(folder: Path) -> tuple[str, ...]:
    """The names of what a tokenizer's `save` put there."""
    if (folder / MODEL_FILE).exists():
        return MODEL_FILE, CONFIG_FILE
    if (folder / OWN_PIECE_FILE).exists():
        return OWN_PIECE_FILE, *TOKENIZER_FILES
    return TOKENIZER_FILES


def _read_folder(
    folder: Path, name: str | None = None, end_token: str | None = None
) -> Tokenizer | PieceTokenizer:
    found = read_pretrained(folder, name)
    if isinstance(found.backend, Path):
        return PieceTokenizer(found.backend, end_token or found.end_token or DEFAULT_END_TOKEN)
    return Tokenizer(found.backend, end_token or found.end_token, folder, found.settings)


def _template_of(backend: tokenizers.Tokenizer, origin: Path) -> Template:
    """Seen around a text of one token, whatever kind of post-processor puts it there."""
    if backend.post_processor is None:
        return Template()
    mark = 2**32 - 1
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": mark}, "text"))
    probe.post_processor = backend.post_processor
    ids = probe.encode("text").ids
    if ids.count(mark) != 1:
        raise UserError(
            f"{origin}: the post_processor of {JSON_FILE} holds the text {ids.count(mark)} times. "
            "Give it a template with one $A."
        )
    place = ids.index(mark)
    return Template(tuple(ids[:place]), tuple(ids[place + 1 :]))
