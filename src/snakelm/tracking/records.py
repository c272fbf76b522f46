"""The versioned JSON files that one step leaves for later ones."""

from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from snakelm.config import Precision
from snakelm.errors import UserError
from snakelm.files import write_text

R = TypeVar("R", bound="Record")


class Record(BaseModel):
    version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls: type[R], path: Path) -> R:
        try:
            values = orjson.loads(path.read_bytes())
            if values["version"] > cls.model_fields["version"].default:
                raise NewerFormat(f"{path} was written by a newer snakelm. Upgrade to read it.")
            return cls.model_validate(values)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Run the step that writes it again.") from None


class NewerFormat(UserError):
    """The file is sound, but this release cannot read it."""


class Trained(Record):
    """trained.json: training reached its last step."""

    steps: int
    checkpoint: str  # a folder in checkpoints/
    final_loss: float | None
    val_loss: float | None
    unigram_val_loss: float | None  # on the same validation samples, from counting tokens
    parameters: int
    flops_per_sample: int
    provenance: dict[str, Any]


class GeneratedText(BaseModel):
    prompt: str
    completion: str
    prompt_ids: list[int]
    completion_ids: list[int]


class Generated(Record):
    """generation/generation.json."""

    samples: list[GeneratedText]
    prefill_ms: float
    decode_tokens_per_second: float | None  # of all prompts together; None after a single token
    device_name: str
    dtype: Precision
    tensor: int
    gemm_methods: dict[str, str]  # what ran for each product


class GemmTiming(BaseModel):
    """One [m, k] x [k, n] product, as one tensor-parallel rank computes it."""

    name: str
    m: int
    k: int
    n: int
    milliseconds: dict[str, float]  # by method
    winner: str


class GemmProfile(Record):
    """gemm/profile.json."""

    device_name: str
    torch_version: str
    dtype: Precision
    products: list[GemmTiming]
    ceiling_flops: dict[Precision, float]  # of one accelerator, or of all of a host's CPU cores
    memory_bytes_per_second: float
