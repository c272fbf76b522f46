"""What cleaning has decided, and the documents that it keeps. The corpus itself is not copied."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from snakelm.config.evaluate import EvaluateConfig
from snakelm.core.errors import UserError
from snakelm.core.files import atomic_file
from snakelm.core.records import Record
from snakelm.data.markers import CorpusFile, name_files
from snakelm.data.readers.compression import Advance
from snakelm.data.readers.documents import read_shard
from snakelm.data.readers.reading import Reading, Tally

_RECORD, _BITS = "cleaned.json", "kept.bits"


class Excerpt(BaseModel):
    document: int  # its number in the corpus, from 1
    text: str


class Example(Excerpt):
    original: Excerpt | None = None  # the earlier document that it copies


class Rule(BaseModel):
    reason: str
    dropped: int
    examples: list[Example] = []  # the first few


class Cleaned(BaseModel):
    documents: int  # before cleaning
    rules: list[Rule]  # all that were applied. A document counts under the first that it breaks
    seconds: float  # of all shards together

    @property
    def dropped(self) -> dict[str, int]:
        return {rule.reason: rule.dropped for rule in self.rules if rule.dropped}

    def describe(self) -> str:
        return ", ".join(f"{count:,} ({reason})" for reason, count in self.dropped.items())


def contamination_reasons(section: EvaluateConfig) -> list[str]:
    """One for each of its texts, and then for each of its tasks."""
    names = [*(f"text {name}" for name in section.texts), *(f"task {t}" for t in section.tasks)]
    return [f"shares a 13-gram with the {name}" for name in names]


class _Stored(Record):
    cleaned: Cleaned
    bounds: list[int]  # the first document of each shard that it was cleaned in, and their total
    crc32: int  # of the bits


@dataclass(frozen=True)
class Kept:
    cleaned: Cleaned
    bounds: list[int]
    bits: bytes  # one for each document

    def write(self, folder: Path) -> None:
        with atomic_file(folder / _BITS) as scratch:
            scratch.write_bytes(self.bits)
        stored = _Stored(cleaned=self.cleaned, bounds=self.bounds, crc32=zlib.crc32(self.bits))
        stored.write(folder / _RECORD)

    @classmethod
    def read_if_sound(cls, folder: Path) -> "Kept | None":
        if not ((stored := _Stored.read_if_sound(folder / _RECORD)) and (folder / _BITS).exists()):
            return None
        bits = (folder / _BITS).read_bytes()
        return (
            cls(stored.cleaned, stored.bounds, bits) if zlib.crc32(bits) == stored.crc32 else None
        )

    def read_shard(
        self,
        files: Sequence[CorpusFile],
        key: str,
        index: int,
        count: int,
        advance: Advance | None = None,
        reading: Reading | None = None,
        tally: Tally | None = None,
    ) -> Iterator[str]:
        """As the readers' own, without what was dropped.

        Documents have known numbers only from the start of a shard that was cleaned, so each of
        those goes whole to one of these.
        """
        shards = len(self.bounds) - 1
        for own in (own for own in range(shards) if own * count // shards == index):
            number, stop = self.bounds[own : own + 2]
            for text in read_shard(files, key, own, shards, advance, reading, tally):
                if number < stop and self.bits[number >> 3] >> (number & 7) & 1:
                    yield text
                number += 1
            if number != stop:
                raise UserError(
                    f"{name_files(files)} has other documents than when it was cleaned. If an edit "
                    "has kept its size and time, use `touch` to have it cleaned again."
                )


def as_bits(is_kept: np.ndarray) -> bytes:
    return np.packbits(is_kept, bitorder="little").tobytes()
