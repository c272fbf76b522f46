"""The `model` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from snakelm.config.section import Section

Probability = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Section):
    family: Literal["gpt2"] = "gpt2"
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
    def _derive_ffn_size(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("hidden_size"), int):
            return {"ffn_size": 4 * values["hidden_size"], **values}
        return values

    @model_validator(mode="after")
    def _check_heads(self) -> "ModelConfig":
        if self.hidden_size % self.heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads})"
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
