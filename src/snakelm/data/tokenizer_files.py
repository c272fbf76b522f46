"""What the kinds of tokenizer share: their files' names, reading and writing them, and errors."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snakelm.errors import UserError
from snakelm.files import write_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
DEFAULT_END_TOKEN = "<|endoftext|>"
_SURROGATE = re.compile("[\ud800-\udfff]")


def write_for_transformers(folder: Path, description: str, end_token: str) -> None:
    """Write TOKENIZER_FILES, which transformers' AutoTokenizer reads."""
    config = {
        # GPT-2's own class would rebuild the tokenizer, and lose what a user's has besides.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": end_token,
        "eos_token": end_token,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    contents = description, json.dumps(config, indent=2) + "\n"
    for name, content in zip(TOKENIZER_FILES, contents, strict=True):
        write_text(folder / name, content)


def no_end_token(origin: Path, end_token: str, special: Sequence[str]) -> UserError:
    return UserError(
        f"{origin} has no token {end_token}. Set tokenizer.end_token to the one that ends "
        "a document" + (f", such as {' or '.join(special[:5])}." if special else ".")
    )


def replace_surrogates(text: str) -> str:
    """Half of a UTF-16 pair has no UTF-8 form, so it becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def read_end_token(config: Path) -> str:
    token = read_object(config).get("eos_token") if config.is_file() else None
    if isinstance(token, dict):  # as older transformers wrote it
        token = token.get("content")
    return str(token or DEFAULT_END_TOKEN)


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not JSON ({error.msg}). Check that this is the right "
            "file, and whole."
        ) from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold a JSON object. Check that this is the right file.")
    return values


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Check that this is the right file.") from None
