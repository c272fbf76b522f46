"""What generating leaves on record. Imports no torch."""

from pydantic import BaseModel, model_validator

from snakelm.config import Precision
from snakelm.core.records import Record


class GeneratedText(BaseModel):
    prompt: str
    completion: str  # the generated parts of `text`
    prompt_ids: list[int]  # with any markers that the model needs
    completion_ids: list[int]
    text: str = ""  # the prompt continued, or with its blanks filled
    spans: list[tuple[str, bool]] = []  # `text` in pieces, each with whether it was generated

    @model_validator(mode="after")
    def _fill_in_the_text(self) -> "GeneratedText":
        self.spans = self.spans or [(self.prompt, False), (self.completion, True)]
        self.text = "".join(piece for piece, _ in self.spans)
        return self


class Generated(Record):
    """generation/generation.json."""

    samples: list[GeneratedText]
    prefill_ms: float  # of a step that took in prompts; the mean, if there were several
    decode_tokens_per_second: float | None  # of all prompts together; None after a single token
    device_name: str
    dtype: Precision
    tensor: int
    gemm_methods: dict[str, str]  # what ran for each matmul
    pipeline: int = 1
    quantize: str | None = None
    graph: bool | None = None  # whether steps were replayed from a graph, if that was recorded
    decode_bytes_per_second: float | None = None  # of weights and cache, on all ranks together
    bandwidth_share: float | None = None
    bandwidth_basis: str | None = None  # what that is a share of
