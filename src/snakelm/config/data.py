"""The `data` and `tokenizer` sections."""

import re
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from snakelm.config.section import Section


class DataConfig(Section):
    dataset: str | None = None  # an entry of config/datasets.yaml, which fills in the keys below
    source: str | None = None  # a path, glob, URL, hf://OWNER/REPO/FILE or pypi:NAME==VERSION
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    members: str | None = None  # a glob that picks files out of an archive
    text_key: str = "text"
    credit: str | None = None
    prefix: str | None = None  # existing .bin and .idx files, without the extension
    split: str = "949,50,1"

    @model_validator(mode="after")
    def _check_one_origin(self) -> "DataConfig":
        if (self.source is None) == (self.prefix is None):
            raise ValueError("give exactly one of dataset, source and prefix")
        return self

    @field_validator("split")
    @classmethod
    def _check_split(cls, split: str) -> str:
        number = r"\s*(\d+\.?\d*|\.\d+)\s*"
        if not re.fullmatch(f"{number}([,/]{number}){{0,2}}", split) or not _shares(split)[0]:
            raise ValueError(f"{split!r} should be shares for training, validation, test: 949,50,1")
        return split

    @property
    def split_shares(self) -> list[float]:
        """Training, validation and test shares, as written."""
        return _shares(self.split)


def _shares(split: str) -> list[float]:
    return [*map(float, re.split("[,/]", split)), 0.0, 0.0][:3]


class TokenizerFiles(Section):
    """The user's own tokenizer: GPT-2-style BPE files, a tokenizer.json, or icetk's model."""

    vocab: str | None = None
    merges: str | None = None
    file: str | None = None
    icetk: str | None = None
    end_token: str = "<|endoftext|>"

    @model_validator(mode="after")
    def _check_files(self) -> "TokenizerFiles":
        kinds = sum(name is not None for name in (self.vocab, self.file, self.icetk))
        if kinds != 1 or (self.vocab is None) != (self.merges is None):
            raise ValueError(
                "give either vocab and merges, file (a tokenizer.json) or icetk (ice_text.model)"
            )
        return self


TokenizerConfig = Annotated[
    Annotated[Literal["gpt2"], Tag("<name>")] | Annotated[TokenizerFiles, Tag("<files>")],
    Discriminator(lambda value: "<name>" if isinstance(value, str) else "<files>"),
]
