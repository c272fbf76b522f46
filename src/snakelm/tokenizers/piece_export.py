"""A SentencePiece model as a tokenizer.json, which is all that transformers reads.

The library does not tell a model's settings, so they are read from its protocol buffer. Field
numbers are those of sentencepiece_model.proto. Its generated reader needs the newest protobuf.
"""

import re
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from snakelm.tokenizers.files import Vocabulary

SPACE = "\u2581"
EXTRA_SPACES = rf"\A +|(?<= ) +|[ {SPACE}]+\z"
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # the model's fields
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24  # the trainer's
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4  # the normalizer's
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_KIND = 3  # a piece's field


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


def can_describe(content: bytes) -> bool:
    return _settings(content, _TRAINER).get(_MODEL_TYPE, _UNIGRAM) in (_UNIGRAM, _BPE)


def describe_pieces(content: bytes, special: Sequence[str]) -> str:
    """`content` is a model that the library has accepted."""
    trainer, normalizer = _settings(content, _TRAINER), _settings(content, _NORMALIZER)
    pieces = [_piece(value) for number, value in _fields(content) if number == _PIECE]
    is_bpe, is_suffix = trainer.get(_MODEL_TYPE) == _BPE, bool(trainer.get(_SPACE_AS_SUFFIX))
    backend = Tokenizer(_bpe(pieces) if is_bpe else _unigram(pieces))
    backend.normalizer = _normalizer(normalizer, is_suffix)
    if whole := [piece.text for piece in pieces if piece.kind == _USER_DEFINED]:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer.get(_ADDS_SPACE, True) and not is_suffix:
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(list(special))
    return backend.to_str()


def piece_vocabulary(content: bytes, model: str) -> tuple[Vocabulary, list[AddedToken]]:
    """What a class of transformers' takes from a model: its pieces, and those to match whole."""
    pieces = [_piece(value) for number, value in _fields(content) if number == _PIECE]
    kinds = (_CONTROL, _USER_DEFINED) if model == "BPE" else (_CONTROL,)
    whole = [
        AddedToken(piece.text, normalized=False, special=piece.kind == _CONTROL)
        for piece in pieces
        if piece.kind in kinds
    ]
    if model != "BPE":
        character_map = _settings(content, _NORMALIZER).get(_CHARACTER_MAP, b"")
        return Vocabulary([(p.text, p.score) for p in pieces], (), character_map), whole
    ids = {piece.text: number for number, piece in enumerate(pieces)}
    return Vocabulary(ids, all_merges(ids)), whole


def with_control_piece(content: bytes, text: str) -> bytes:
    """The model with that piece as a control symbol, which no text becomes."""
    place = 0
    for number, value in _fields(content):
        if number != _PIECE:
            continue
        place = content.index(value, place)
        if _piece(value).text == text:
            changed = value + bytes([8 * _KIND, _CONTROL])  # of a repeated field, the last counts
            start = place - len(_length(value))
            return content[:start] + _length(changed) + changed + content[place + len(value) :]
        place += len(value)
    raise KeyError(text)


def _length(message: bytes) -> bytes:
    """As a protocol buffer states it: seven bits to a byte."""
    size, stated = len(message), bytearray()
    while size >= 0x80:
        stated.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*stated, size])


def all_merges(pieces: Collection[str]) -> list[tuple[str, str]]:
    """Every way to join two of them into a third, in the order of the third."""
    return [
        (text[:cut], text[cut:])
        for text in pieces
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]


def _unigram(pieces: list[_Piece]) -> models.Unigram:
    unknown = [piece.kind for piece in pieces].index(_UNKNOWN)
    # Other pieces have the score 0, with which text that spells their names would become them.
    lowest = min((piece.score for piece in pieces if piece.kind == _NORMAL), default=0.0)
    scores = [(p.text, p.score if p.kind in (_NORMAL, _USER_DEFINED) else lowest) for p in pieces]
    return models.Unigram(scores, unknown, any(piece.kind == _BYTE for piece in pieces))


def _bpe(pieces: list[_Piece]) -> models.BPE:
    """SentencePiece joins any two neighbours that spell a piece, the best score first."""
    scores = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    merges = all_merges(dict.fromkeys(sorted(scores, key=scores.__getitem__, reverse=True)))
    return models.BPE(
        {piece.text: number for number, piece in enumerate(pieces)},
        merges,
        unk_token=next(piece.text for piece in pieces if piece.kind == _UNKNOWN),
        fuse_unk=True,
        byte_fallback=any(piece.kind == _BYTE for piece in pieces),
        ignore_merges=any(piece.kind == _USER_DEFINED for piece in pieces),
    )


def _normalizer(settings: dict[int, Any], is_suffix: bool) -> normalizers.Sequence:
    steps: list[normalizers.Normalizer] = []
    if character_map := settings.get(_CHARACTER_MAP):
        steps.append(normalizers.Precompiled(character_map))
    if settings.get(_SQUEEZES_SPACES, True):
        steps.append(normalizers.Replace(Regex(EXTRA_SPACES), ""))
    if settings.get(_ADDS_SPACE, True):
        at_end = normalizers.Replace(Regex(r"(?<=[\s\S])\z"), " ")
        steps.append(at_end if is_suffix else normalizers.Prepend(" "))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def _piece(message: bytes) -> _Piece:
    fields = dict(_fields(message))
    (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
    return _Piece(fields[1].decode(), score, fields.get(_KIND, _NORMAL))


def _settings(content: bytes, field: int) -> dict[int, Any]:
    return dict(_fields(b"".join(value for number, value in _fields(content) if number == field)))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its value as an integer or as bytes."""
    place = 0
    while place < len(message):
        tag, place = _integer(message, place)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, place = _integer(message, place)
            yield number, value
            continue
        if wire_type == 2:
            size, place = _integer(message, place)
        else:
            size = 8 if wire_type == 1 else 4
        yield number, message[place : place + size]
        place += size


def _integer(message: bytes, place: int) -> tuple[int, int]:
    """The one at `place`, and the place after it."""
    value = shift = 0
    while True:
        byte, place = message[place], place + 1
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value, place
