"""What the ranks of an evaluation are sent. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import InferenceConfig
from snakelm.evaluate.texts import TokenText


@dataclass(frozen=True)
class Candidate:
    """A model with what it is to score, all read and checked before any rank starts."""

    name: str
    found: FoundModel
    window: int
    texts: dict[str, TokenText]
    tokens: dict[str, int]  # that will be scored, of each


@dataclass(frozen=True)
class Request:
    candidates: list[Candidate]
    tasks: dict[str, Path]  # prepared
    settings: InferenceConfig
    replicas: int
    tokenizer: Path | None  # in place of each model's own
