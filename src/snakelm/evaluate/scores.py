"""What evaluating finds. Imports no torch."""

import math

from pydantic import BaseModel, Field

from snakelm.evaluate.tasks import Answers


class Score(BaseModel):
    name: str  # of the text or task
    metric: str
    value: float
    standard_error: float | None  # None if there are too few examples to tell
    examples: int
    chance: float | None = None  # what blind guessing gives
    higher_is_better: bool
    prompting: str | None = None  # of a task, such as "5-shot, chat". Only equal ones compare


class TextScore(BaseModel):
    documents: int  # or pairs, or conversations
    windows: int
    tokens: int  # that were scored
    bytes: int | None  # of those, as UTF-8
    loss: float  # in nats a token
    perplexity: float
    bits_per_byte: float | None
    loss_standard_error: float | None
    bits_per_byte_standard_error: float | None
    chance_loss: float  # if every token were as likely as any other
    window: int  # the most tokens that were fed together
    scored: str  # which tokens, and given what
    max_tokens: int | None = None  # caps on how much of the text was taken
    max_documents: int | None = None
    is_whole: bool = True  # unless the text goes on beyond one
    skipped_records: int = 0  # bad ones
    residuals: dict[str, list[float]] = Field({}, exclude=True)  # `Ratio`'s, by metric

    @property
    def examples(self) -> int:
        """What the standard errors take to be independent."""
        return self.documents if self.documents > 1 else self.windows

    def scores(self, name: str) -> list[Score]:
        error, chance = self.loss_standard_error, self.chance_loss
        figures = {
            "loss": (self.loss, error, chance),
            "perplexity": (self.perplexity, error and error * self.perplexity, math.exp(chance)),
        }
        if self.bits_per_byte is not None and self.bytes:
            blind = chance * self.tokens / self.bytes / math.log(2)
            figures["bits_per_byte"] = self.bits_per_byte, self.bits_per_byte_standard_error, blind
        return [
            Score(
                name=name,
                metric=metric,
                value=value,
                standard_error=standard_error,
                examples=self.examples,
                chance=blind_guess,
                higher_is_better=False,
            )
            for metric, (value, standard_error, blind_guess) in figures.items()
        ]


class Evaluation(BaseModel):
    """Of one model."""

    model: str  # as it was named
    texts: dict[str, TextScore]
    tasks: list[Score] = []  # what the harness makes of the `answers`, on a host that has it
    answers: dict[str, Answers] = Field({}, exclude=True)  # by the task's name
    dtype: str
    quantize: str | None
    device_name: str
    tensor: int
    pipeline: int
    replicas: int
    seconds: float  # of loading and scoring

    @property
    def scores(self) -> list[Score]:
        of_texts = (score for name, text in self.texts.items() for score in text.scores(name))
        return [*of_texts, *self.tasks]
