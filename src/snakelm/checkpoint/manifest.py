"""What a native checkpoint says about itself, and finding checkpoints. Imports no torch."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import orjson
from pydantic import BaseModel, ValidationInfo, field_validator

from snakelm.checkpoint.parts import Quantization
from snakelm.checkpoint.trained import ScoredPair, StepRange
from snakelm.config.families import is_family
from snakelm.config.model import AnyModelConfig
from snakelm.core.errors import NewerFormat
from snakelm.core.files import sha256_of, write_text
from snakelm.core.records import Record

MANIFEST = "manifest.json"
INTEGERS, SCALES = "/integers", "/scales"  # follow the name of a quantised weight
_VERSION = 2
_CHECKSUM = "checksum"


class StoredFile(BaseModel):
    bytes: int
    sha256: str
    starts: dict[str, list[int]] = {}  # for each tensor, where it begins in the whole one


class TrainingState(BaseModel):
    """All but the tensors. Random numbers follow from the seed and `consumed_samples`."""

    data_fingerprint: str
    data_version: int = 1  # of the rules by which its corpus was read and split
    settings: dict[str, Any]  # as in {"train.seed": 1234}
    step_ranges: list[StepRange] = []  # version 1 has none
    provenance: dict[str, Any] = {}
    source_dtype: str | None = None  # `fp16` or `bf16`, if it began with such weights
    step: int = 0
    updates: int = 0  # Adam's count: the steps that were not skipped
    consumed_samples: int = 0
    segments: list[int] = []  # lengths of the separately shuffled runs of samples
    stage_bounds: list[int] = []  # where each of `data.stages` begins among them, and the run ends
    decay_steps: int = 0
    loss_scale: float | None = None
    steps_at_scale: int = 0
    expert_load: list[list[int]] = []  # of the last update, by layer, for the balancing loss
    bad_steps: int = 0  # in a row, up to now
    loss: float | None = None
    val_loss: float | None = None
    val_samples: int = 0
    scores: dict[str, float] = {}  # of the last validation, as in `Trained`
    scored_step: int | None = None  # after which that was
    samples: list[ScoredPair] = []


class Manifest(Record):
    """From version 2 on, the file also holds a checksum of all its other values."""

    REMEDY: ClassVar[str] = "Copy it again, or use another checkpoint."

    version: int = _VERSION
    model: AnyModelConfig
    files: dict[str, StoredFile]
    state: TrainingState | None = None  # None for weights alone
    quantization: Quantization | None = None

    @field_validator("model", mode="before")
    @classmethod
    def _refuse_unknown_family(cls, model: Any, info: ValidationInfo) -> Any:
        """Where a checksum vouches for the name, it must not be taken for damage."""
        if info.context and info.data.get("version") == _VERSION and not is_family(model["family"]):
            raise NewerFormat(
                f"{info.context['path']} holds a model of family {model['family']}. "
                "Install the package that provides it, or upgrade snakelm."
            )
        return model

    def write(self, path: Path) -> None:
        values = orjson.loads(self.model_dump_json()) | {"version": _VERSION}
        values[_CHECKSUM] = _checksum_of(values)
        write_text(path, json.dumps(values, indent=2) + "\n")

    @staticmethod
    def is_intact(values: dict[str, Any]) -> bool:
        """The version says whether there is a checksum, but it may itself be what is damaged."""
        version = values["version"]
        if version == 1:
            return _CHECKSUM not in values
        fits = values.get(_CHECKSUM) == _checksum_of(values | {"version": _VERSION})
        return fits if version == _VERSION else version > _VERSION and not fits


def _checksum_of(values: dict[str, Any]) -> str:
    others = {key: value for key, value in values.items() if key != _CHECKSUM}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def describe_file(path: Path, starts: dict[str, list[int]] | None = None) -> StoredFile:
    return StoredFile(bytes=path.stat().st_size, sha256=sha256_of(path), starts=starts or {})


def find_damage(folder: Path, files: Iterable[tuple[str, StoredFile]]) -> str | None:
    """What is wrong with the first of `files` that is not as it was written."""
    for name, expected in files:
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != expected.bytes:
            return f"{path} has {size} bytes instead of {expected.bytes}"
        if sha256_of(path) != expected.sha256:
            return f"{path} does not match its checksum"
    return None


def checkpoint_name(step: int) -> str:
    return f"step-{step:07d}"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """The committed checkpoints in a `checkpoints/` folder, by step, oldest first."""
    found = {
        int(match[1]): path
        for path in folder.glob("step-*")
        if (match := re.fullmatch(r"step-(\d+)", path.name))
    }
    return dict(sorted(found.items()))
