"""The `model` section."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from snakelm.config.section import Section

Probability = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Section):
    family: Literal["gpt2", "glm"] = "gpt2"
    layers: PositiveInt
    hidden_size: PositiveInt
    heads: PositiveInt
    ffn_size: PositiveInt
    seq_length: PositiveInt = 1024
    vocab_size: PositiveInt | None = None  # the tokenizer's, unless given
    dropout: Probability = 0.0  # wherever the next three keys are silent
    embedding_dropout: Probability | None = None
    attention_dropout: Probability | None = None
    residual_dropout: Probability | None = None
    activation: Literal["gelu_tanh", "gelu"] = "gelu_tanh"
    norm_epsilon: PositiveFloat = 1e-5
    init_std: PositiveFloat = 0.02

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_family(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(hidden := values.get("hidden_size"), int)):
            return values
        if values.get("family") == "glm":  # three matrices of 8/3 weigh as much as two of 4
            return {"ffn_size": 16 * math.ceil(hidden / 6), "activation": "gelu", **values}
        return {"ffn_size": 4 * hidden, **values}

    @model_validator(mode="after")
    def _check_heads(self) -> "ModelConfig":
        if self.hidden_size % self.heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads})"
            )
        if self.family == "glm" and (self.head_size % 2 or self.seq_length < 8):
            raise ValueError(
                f"glm needs an even hidden_size / heads ({self.head_size}), for its rotary "
                f"positions, and a seq_length ({self.seq_length}) of 8 or more"
            )
        return self

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    def dropout_at(self, site: Literal["embedding", "attention", "residual"]) -> float:
        own: float | None = getattr(self, f"{site}_dropout")
        return self.dropout if own is None else own

    def tensor_parallel_problem(self, ranks: int, key: str) -> str | None:
        """Why `ranks` tensor-parallel ranks, set by `key`, cannot share this model, if so."""
        for name, size in (("heads", self.heads), ("ffn_size", self.ffn_size)):
            if size % ranks:
                sizes = range(1, self.heads + 1)
                fits = [str(n) for n in sizes if self.heads % n == self.ffn_size % n == 0]
                return (
                    f"model.{name} ({size}) is not divisible by {key} ({ranks}). "
                    f"Set {key} to one of {', '.join(fits)}."
                )
        return None
