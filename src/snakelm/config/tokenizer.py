"""The `tokenizer` section."""

import re
from typing import Annotated

from pydantic import AfterValidator, Discriminator, Tag, model_validator

from snakelm.config.section import Section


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


def _check_tokenizer_name(name: str) -> str:
    if not re.fullmatch(r"gpt2|hf://[\w.-]+/[\w.-]+(@[\w.-]+)?", name):
        raise ValueError(f"should be 'gpt2', hf://OWNER/REPO or keys that name files, not {name!r}")
    return name


TokenizerConfig = Annotated[
    Annotated[str, AfterValidator(_check_tokenizer_name), Tag("<name>")]
    | Annotated[TokenizerFiles, Tag("<files>")],
    Discriminator(lambda value: "<name>" if isinstance(value, str) else "<files>"),
]
