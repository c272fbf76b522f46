"""What evaluating leaves in a run's evaluation/ folder. Imports no torch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from snakelm.config import RunFolder
from snakelm.config.evaluate import TEST_SHARE, plain_name
from snakelm.core.records import Record
from snakelm.evaluate.scores import Score

Kind = Literal["test", "text", "task"]  # `test` is the share that data.split sets aside


class RunScore(Score):
    kind: Kind
    step: int | None  # of training. None in a run that has none
    basis: str  # a digest of what was scored. Only scores of one metric and basis compare
    residuals: list[float] = []  # by groups of documents, for the error of a difference

    @property
    def key(self) -> str:
        """In MLflow, as in `text.news.loss`."""
        kind = "" if self.kind == "test" else f"{self.kind}."
        return f"{kind}{plain_name(self.name)}.{plain_name(self.metric)}"


class ScoredText(BaseModel):
    name: str
    source: str  # without secrets
    documents: int  # or pairs, or conversations
    tokens: int
    bytes: int | None
    window: int
    scored: str  # which tokens, and given what
    is_whole: bool

    @property
    def is_test_share(self) -> bool:
        return self.name.startswith(TEST_SHARE)


class Evaluated(Record):
    """evaluation.json. The answers to tasks lie beside it."""

    steps: list[int | None]  # after which the model was scored. The last is the run's result
    scores: list[RunScore] = []
    texts: list[ScoredText] = []
    notes: list[str] = []  # on what was left out
    dtype: str | None = None
    quantize: str | None = None
    device_name: str | None = None


class TaskScores(Record):
    """tasks.json: what the harness made of the answers."""

    scores: list[RunScore]


def answers_file(folder: RunFolder, step: int | None, task_number: int) -> Path:
    return folder.evaluation.with_name("answers") / f"step-{step or 0}-task-{task_number}.json"
