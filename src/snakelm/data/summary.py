"""What token files hold, what was left out of them, and how much of them a run sees."""

from pathlib import Path

from pydantic import BaseModel

from snakelm.config import RunFolder
from snakelm.tracking.records import Record


class Lengths(BaseModel):
    """Of documents, in tokens, with their end token."""

    shortest: int
    median: int
    mean: float
    p95: int
    longest: int
    histogram: list[int]  # item i counts those with 2^i to 2^(i+1) - 1 tokens


class Reading(Record):
    """reading.json, beside token files in the store: what only tokenising could know."""

    text_bytes: int | None = None  # of the documents that were kept, as UTF-8
    dropped: dict[str, int] = {}  # by reason, such as "empty"
    replaced_surrogates: int = 0

    @staticmethod
    def beside(prefix: Path) -> Path:
        return prefix.with_name("reading.json")


class CorpusSummary(BaseModel):
    """One data set of a run."""

    name: str  # the data set, source or prefix, without secrets
    weight: float  # its share of the samples: 1 unless it is in a blend
    unit: str = "documents"  # or "pairs"
    documents: int
    tokens: int
    bytes_per_token: float | None  # None for token files made elsewhere, and for pairs
    lengths: Lengths
    dropped: dict[str, int] | None  # by reason; None where nobody knows
    replaced_surrogates: int | None
    epochs: float  # how often the run's steps pass over its training split


class DataSummary(Record):
    """data.json in a run's folder. Training writes it, so it outlasts the token files."""

    corpora: list[CorpusSummary]  # one, or those of a blend in their order

    @staticmethod
    def path(folder: RunFolder) -> Path:
        return folder.root / "data.json"

    @classmethod
    def of(cls, folder: RunFolder) -> "DataSummary | None":
        """None for a run that has not trained, or did so under an earlier release."""
        return cls.read(cls.path(folder)) if cls.path(folder).is_file() else None
