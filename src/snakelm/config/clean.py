"""The `data.clean` section."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from snakelm.config.section import Section


class CleanConfig(Section):
    dedup: Literal["exact", "near"] | None = None
    """Keep only the first copy of a document. `near` also finds edited copies, by MinHash."""
    similarity: Annotated[float, Field(ge=0.3, le=1)] = 0.7
    """For `near`: the Jaccard similarity of their word 5-grams from which two documents are
    copies."""
    quality: bool = False
    """Drop documents that break one of the Gopher quality rules."""
    decontaminate: bool = False
    """Drop documents that share 13 words in a row with one of `evaluate.texts` or
    `evaluate.tasks`."""

    @model_validator(mode="after")
    def _check_similarity(self) -> "CleanConfig":
        if (
            self.dedup != "near"
            and self.similarity != type(self).model_fields["similarity"].default
        ):
            raise ValueError("similarity goes with dedup: near")
        return self

    @property
    def does_anything(self) -> bool:
        return bool(self.dedup or self.quality or self.decontaminate)
