"""What the ranks of an evaluation are sent. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import InferenceConfig
from snakelm.evaluate.scores import Score
from snakelm.evaluate.texts import TokenText

if TYPE_CHECKING:
    from snakelm.evaluate.evaluator import Evaluator


class Tasks(Protocol):
    """Picklable, and already checked."""

    def score(self, evaluator: "Evaluator", window: int) -> list[Score]:
        """Every rank calls it. No more than `window` tokens are to be fed together."""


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
    tasks: Tasks | None
    settings: InferenceConfig
    replicas: int
    max_tokens: int | None
    tokenizer: Path | None  # in place of each model's own
