"""The `evaluate` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from snakelm.config.data import DataConfig, SourceConfig
from snakelm.config.limits import Ranks
from snakelm.config.section import Section

TEST_SHARE = "test share"  # its name among the texts


class TextConfig(SourceConfig):
    """Documents to score, which are read as a corpus is."""

    @model_validator(mode="after")
    def _check_source(self) -> "TextConfig":
        if not self.source:
            raise ValueError("give a dataset or a source")
        return self

    @property
    def data(self) -> DataConfig:
        return DataConfig(**self.model_dump())


def plain_name(name: str) -> str:
    """In the few characters that MLflow takes."""
    return re.sub(r"[^\w-]+", "_", name)[:100]


def _from_source(value: Any) -> Any:
    if not isinstance(value, str | dict | TextConfig):
        raise ValueError("name one source, such as news/*.jsonl, or give keys as in {source: FILE}")
    return {"source": value} if isinstance(value, str) else value


class EvaluateConfig(Section):
    texts: dict[str, Annotated[TextConfig, BeforeValidator(_from_source)]] = {}
    """Further texts, by names of your choice. Each is written as `data.source` is, or has the keys
    of this section."""
    tasks: list[Annotated[str, Field(min_length=1)]] = []
    """Tasks of lm-evaluation-harness, each by its name or as its YAML file."""
    few_shot: NonNegativeInt | None = None
    """Solved examples before each question of a task. Unset: the task's own number."""
    limit: PositiveInt | None = None
    """Score only this many first examples of each task, and documents of each of `texts`."""
    chat: bool = False
    """Put the tasks' questions through the model's chat template."""
    test_tokens: NonNegativeInt = 250_000
    """Score only this many first tokens of each data set's test share. 0 leaves it out."""
    text_tokens: PositiveInt | None = None
    """The same for each of `texts`. Unset: all."""
    window: Annotated[int, Field(ge=16)] | None = None
    """The most tokens of a document that are fed together. Unset: `model.seq_length`."""
    starting_weights: bool = False
    """Also score the model before training, as step 0 of a curve."""
    checkpoints: bool = False
    """Also score the earlier checkpoints that `train.keep_checkpoints` has kept, for a curve."""

    data: Ranks = 1
    """Data-parallel replicas, which share the work."""
    tensor: Ranks | None = None
    """Tensor-parallel ranks. Unset, this and the next three keys are as in `inference`."""
    pipeline: Ranks | None = None
    """Pipeline stages."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] | None = None
    """Of the weights and the matmuls."""
    quantize: Literal["none", "int8", "int4"] | None = None
    """Score the model with its linear weights as integers."""

    @field_validator("texts", mode="before")
    @classmethod
    def _check_named(cls, texts: object) -> object:
        if isinstance(texts, str | list):
            raise ValueError("give each text a name, as in {news: news/*.jsonl}")
        return texts

    @field_validator("texts")
    @classmethod
    def _check_names(cls, texts: dict[str, TextConfig]) -> dict[str, TextConfig]:
        for name in texts:
            if not name.strip() or name.startswith(TEST_SHARE):
                raise ValueError(f"a text cannot be called {name!r}. Choose another name")
        if len({plain_name(name) for name in texts}) < len(texts):
            raise ValueError("two names differ only in punctuation. Rename one")
        return texts

    @field_validator("tasks")
    @classmethod
    def _each_once(cls, tasks: list[str]) -> list[str]:
        return list(dict.fromkeys(tasks))

    @property
    def lists_anything(self) -> bool:
        return bool(self.texts or self.tasks)
