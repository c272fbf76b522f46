"""Which of llama.cpp's tokenizers gives the ids of a tokenizer.json.

A GGUF file holds a vocabulary, but no rules: it names one of the sets that llama.cpp has built in.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.tokenizers.classes import LLAMA3_WORDS, QWEN_WORDS
from snakelm.tokenizers.piece_export import EXTRA_SPACES, SPACE, all_merges

Description = dict[str, Any]

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS, _BYTES = "ByteLevel", "ByteLevel without use_regex"
# `tokenizer.ggml.pre`, by the pre-tokenizer's steps and by `ignore_merges`.
_PRE: dict[tuple[tuple[str, ...], bool], str] = {
    ((_WORDS,), False): "gpt-2",
    (("Digits", _WORDS), False): "smollm",
    ((f"Split at {QWEN_WORDS}", _BYTES), False): "qwen2",
    ((f"Split at {LLAMA3_WORDS}", _BYTES), True): "llama-bpe",
    ((f"Split at {LLAMA3_WORDS}", _BYTES), False): "dbrx",
    ((f"Split at {TEKKEN_WORDS}", _BYTES), True): "tekken",
}
_PREFIX, _SQUEEZE, _ESCAPE = "a leading space", "remove_extra_whitespaces", "escaped spaces"


@dataclass(frozen=True)
class Rules:
    model: str  # `tokenizer.ggml.model`
    pre: str = "default"
    merges: Sequence[str] = ()
    scores: dict[str, float] = field(default_factory=dict)  # by token
    adds_space: bool = False
    squeezes_spaces: bool = False
    character_map: bytes = b""


def rules_of(description: Description, piece_scores: dict[str, float] | None) -> Rules:
    """`piece_scores` are those of the SentencePiece model that it describes, if there is one."""
    model = description["model"]
    for token in description["added_tokens"]:
        for flag in ("lstrip", "rstrip", "single_word"):
            if token[flag]:
                refuse(f"{flag} on the token {token['content']}")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            refuse(f"a {model['type']} model with a {key}")
    normalizers = _steps(description["normalizer"], "normalizers")
    splits = _steps(description["pre_tokenizer"], "pretokenizers")
    if model["type"] == "Unigram":
        # SentencePiece's own user-defined symbols win by their scores, without being split off.
        return _unigram(model, normalizers, [] if piece_scores else splits)
    if model["type"] != "BPE":
        refuse(f"a {model['type']} model")
    if any(step["type"] == "ByteLevel" for step in splits):
        return _byte_level(model, normalizers, splits)
    if piece_scores and splits:
        refuse("SentencePiece's BPE with user_defined_symbols")
    return _piece_bpe(description, normalizers, splits, piece_scores)


def refuse(rule: str) -> NoReturn:
    raise UserError(
        f"the tokenizer has {rule}, which llama.cpp lacks, so it would give the model other ids. "
        "Use --to hf."
    )


def _note(case: str) -> None:
    """For the tokenizers of released models, whose every GGUF file has this difference."""
    warn(f"llama.cpp may give other ids than snakelm for {case}")


def _byte_level(
    model: Description, normalizers: list[Description], splits: list[Description]
) -> Rules:
    _allow(normalizers, "byte-level BPE", ["NFC"])
    steps, whole_words = tuple(map(_name_of, splits)), model["ignore_merges"]
    if not (pre := _PRE.get((steps, whole_words))):
        merging = "ignore_merges and " if whole_words else ""
        refuse(f"{merging}the pre-tokenizer {', then '.join(steps)}")
    if normalizers:
        _note("text that is not in Unicode's normal form NFC")
    if pre == "tekken":
        _note("words with a capital inside that is not ASCII")
    # It needs at least one, and no byte is written as this character.
    merges = [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"]
    return Rules("gpt2", pre, merges)


def _piece_bpe(
    description: Description,
    normalizers: list[Description],
    splits: list[Description],
    scores: dict[str, float] | None,
) -> Rules:
    """llama.cpp joins any two neighbours that spell a token, the best score first."""
    model, kind = description["model"], "SentencePiece's BPE"
    if (
        not model["byte_fallback"]
        or sum(map(bool, map(BYTE_TOKEN.fullmatch, model["vocab"]))) < 256
    ):
        refuse(f"{kind} without byte_fallback")
    if model["ignore_merges"]:
        refuse(f"{kind} with ignore_merges")
    if [*map(_name_of, splits)] == ["Metaspace"] and not splits[0]["split"]:
        _allow(normalizers, kind, [])
        if adds_space := splits[0]["prepend_scheme"] != "never":
            _note("text that begins with a space, or follows a special token")
    else:
        _allow(splits, kind, [])
        adds_space = _PREFIX in _allow(normalizers, kind, [_PREFIX, _ESCAPE], needed=_ESCAPE)
        if adds_space and any(token["normalized"] for token in description["added_tokens"]):
            _note("text in which an added token is written out")
    if scores is None:
        merges = dict.fromkeys(map(tuple, model["merges"]))
        added = {token["content"] for token in description["added_tokens"]}
        ordinary = {token: n for token, n in model["vocab"].items() if token not in added}
        if missing := next((pair for pair in all_merges(ordinary) if pair not in merges), None):
            refuse(f"{kind} in which {missing[0]!r} and {missing[1]!r} stay apart")
        scores = {}
        for rank, pair in enumerate(merges):
            scores.setdefault("".join(pair), -float(rank))
    return Rules("llama", scores=scores, adds_space=adds_space)


def _unigram(
    model: Description, normalizers: list[Description], splits: list[Description]
) -> Rules:
    kind = "a unigram model"
    if model["byte_fallback"]:
        refuse(f"{kind} with byte_fallback")
    _allow(splits, kind, [])
    names = _allow(normalizers, kind, ["Precompiled", _SQUEEZE, _PREFIX, _ESCAPE], needed=_ESCAPE)
    if _SQUEEZE in names and _PREFIX not in names:
        refuse(f"{kind} with {_SQUEEZE}, but without add_dummy_prefix")
    return Rules(
        "t5",
        scores=dict(model["vocab"]),
        adds_space=_PREFIX in names,
        squeezes_spaces=_SQUEEZE in names,
        character_map=base64.b64decode(normalizers[0].get("precompiled_charsmap", "")),
    )


def _steps(rule: Description | None, key: str) -> list[Description]:
    if rule is None:
        return []
    return [step for each in rule[key] for step in _steps(each, key)] if key in rule else [rule]


def _allow(
    steps: list[Description], kind: str, known: Sequence[str], needed: str | None = None
) -> list[str]:
    """The names of the steps, which must be some of those `known`, in that order."""
    names, remaining = list(map(_name_of, steps)), iter(known)
    for name in names:
        if name not in remaining:
            refuse(f"{kind} with the step {name}")
    if needed and needed not in names:
        refuse(f"{kind} without {needed}")
    return names


def _name_of(step: Description) -> str:
    """With any setting that sets it apart from the steps that llama.cpp has."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return "ByteLevel with add_prefix_space"
        case {"type": "ByteLevel", "use_regex": False}:
            return _BYTES
        case {"type": "Digits", "individual_digits": False}:
            return "Digits without individual_digits"
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return f"Split at {pattern}"
        case {"type": "Metaspace"} if step["replacement"] != SPACE:
            return f"Metaspace with {step['replacement']!r}"
        case {"type": "Prepend"} if step["prepend"] in (" ", SPACE):
            return _PREFIX
        case {"type": "Replace", "pattern": {"String": " "}} if step["content"] == SPACE:
            return _ESCAPE
        case {"type": "Replace", "content": ""} if step["pattern"] == {"Regex": EXTRA_SPACES}:
            return _SQUEEZE
    return str(step["type"])
