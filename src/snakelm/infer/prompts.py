"""Prompts as ids, checked against the model before any rank starts."""

import re
from collections.abc import Sequence
from pathlib import Path

from snakelm.config import ModelConfig
from snakelm.console import warn
from snakelm.data.tokenizer import Tokenizer
from snakelm.errors import UserError


def encode_prompts(texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """An empty prompt is the end token, which comes before every document in training."""
    return [tokenizer.encode(text) or [tokenizer.end_id] for text in texts]


def read_start_ids(path: Path) -> list[list[int]]:
    """A prompt on each line, as ids with commas or spaces between them."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        words = line.replace(",", " ").split()
        for word in words:
            if not re.fullmatch(r"-?\d{1,18}", word):
                raise UserError(
                    f"{path}, line {number}: {word[:20]!r} is not a token id. Write one prompt a "
                    "line, as in 464, 3162."
                )
        if words:
            prompts.append([int(word) for word in words])
    if not prompts:
        raise UserError(f"{path} holds no ids. Write one prompt a line, as in 464, 3162.")
    return prompts


def check_prompts(prompts: Sequence[Sequence[int]], model: ModelConfig) -> None:
    assert model.vocab_size is not None
    for number, ids in enumerate(prompts, 1):
        if not 0 < len(ids) < model.seq_length:
            raise UserError(
                f"prompt {number} has {len(ids)} tokens, and the model has {model.seq_length} "
                f"positions for prompt and continuation. Give 1 to {model.seq_length - 1} tokens."
            )
        for token in ids:
            if not 0 <= token < model.vocab_size:
                raise UserError(
                    f"prompt {number} has the id {token}, but the model's ids run from 0 to "
                    f"{model.vocab_size - 1}. Encode it with the model's own tokenizer."
                )


def warn_if_cramped(prompts: Sequence[Sequence[int]], model: ModelConfig, new_tokens: int) -> None:
    number, longest = max(enumerate(map(len, prompts), 1), key=lambda pair: pair[1])
    if longest + new_tokens > model.seq_length:
        warn(
            f"the model's {model.seq_length} positions leave room for "
            f"{model.seq_length - longest} new tokens after prompt {number}, not {new_tokens}"
        )
