"""The `inference` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from snakelm.config.section import Section, Seed


class InferenceConfig(Section):
    tensor: PositiveInt = 1
    pipeline: Literal[1] = 1
    prompts: Annotated[list[str], Field(min_length=1)] = ["The"]
    max_new_tokens: PositiveInt = 32
    greedy: bool = False
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0  # 0 keeps every token
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Seed = 1234
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    def files(self) -> dict[str, str]:
        """The paths that these settings name, by key."""
        return {}
