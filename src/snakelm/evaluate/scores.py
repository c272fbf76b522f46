"""What evaluating finds. Imports no torch."""

import math

from pydantic import BaseModel


class Score(BaseModel):
    name: str  # of the text or task
    metric: str
    value: float
    standard_error: float | None  # None if there are too few examples to tell
    examples: int
    chance: float | None = None  # what blind guessing gives
    higher_is_better: bool


class TextScore(BaseModel):
    documents: int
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
                examples=self.documents,
                chance=blind_guess,
                higher_is_better=False,
            )
            for metric, (value, standard_error, blind_guess) in figures.items()
        ]
