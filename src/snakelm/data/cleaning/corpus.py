"""Cleaning a corpus. Each shard gives a row for each document, and all rows together decide."""

import os
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snakelm.config.clean import CleanConfig
from snakelm.core.bars import byte_progress
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.core.files import atomic_file, writing_to
from snakelm.core.records import Record
from snakelm.data.cleaning import duplicates, quality
from snakelm.data.cleaning.contamination import EvaluationIndex
from snakelm.data.cleaning.words import Words
from snakelm.data.markers import CorpusFile, name_files, remove_leftovers, sole_writer, total_bytes
from snakelm.data.readers.compression import Advance
from snakelm.data.readers.documents import read_shard
from snakelm.data.readers.reading import Reading
from snakelm.data.tokens.cleaned import Cleaned, Example, Excerpt, Kept, Rule, as_bits
from snakelm.data.tokens.corpus import in_batches
from snakelm.data.tokens.shards import Shard

EXACT, NEAR = "exact duplicate", "near duplicate"
MOST_THREADS = 4  # more would wait for the interpreter's lock
_KEPT = 0  # a verdict. Any other is the number of a reason, from 1
_BATCH_CHARACTERS = 1 << 18
_EXAMPLES, _EXCERPT_CHARACTERS = 3, 300
_COPIED_BYTES = 1 << 20


class _Examined(Record):
    """A shard's record is written last, and stands for its rows."""

    documents: int
    crc32: int
    seconds: float


@dataclass(frozen=True)
class Cleaning:
    """A corpus with all that determines which of its documents are kept."""

    files: Sequence[CorpusFile]
    settings: CleanConfig
    key: str = "text"
    reading: Reading = field(default_factory=Reading)
    # What gives the texts of each evaluation, by the reason for dropping what overlaps them.
    evaluations: Mapping[str, Callable[[], Iterable[str]]] = field(default_factory=dict)
    threads: int | None = None  # at most

    def write(self, folder: Path, shards: int = 1) -> Kept:
        """Unless `folder` has it. It is the same for any number of shards, and uses those there."""
        with sole_writer(folder / "cleaned"):
            if kept := Kept.read_if_sound(folder):
                return kept
            remove_leftovers(folder)
            parts = {shard: self.write_shard(shard, folder) for shard in Shard.all_of(shards)}
            kept = self._decide(parts, folder)
            kept.write(folder)
            shutil.rmtree(folder / "shards", ignore_errors=True)
        cleaned = kept.cleaned
        say(f"Cleaned it in {cleaned.seconds:.1f} s", "detail")
        say(f"{cleaned.documents:,} documents; dropped {cleaned.describe() or 'none'}", "result")
        return kept

    def write_shard(self, shard: Shard, folder: Path) -> _Examined:
        """Unless it is there."""
        path = _rows_path(shard, folder)
        with sole_writer(path):
            made = _Examined.read_if_sound(path.with_suffix(".json"))
            if made and path.exists() and made.crc32 == _crc32_of(path):
                return made
            for leftover in path.parent.glob(f".{shard}.*.partial"):
                leftover.unlink()
            with atomic_file(path) as scratch, scratch.open("wb") as rows:
                made = self._examine_shard(shard, rows)
            made.write(path.with_suffix(".json"))
        say(f"Shard {shard.number} of {shard.total} has {made.documents:,} documents", "detail")
        return made

    @cached_property
    def _verdicts(self) -> dict[str, int]:
        """By reason. Copies come last, so that the one which is kept has passed the other rules."""
        copies = {None: (), "exact": (EXACT,), "near": (EXACT, NEAR)}[self.settings.dedup]
        reasons = [*(quality.RULES if self.settings.quality else ()), *self.evaluations, *copies]
        return {reason: number for number, reason in enumerate(reasons, _KEPT + 1)}

    @cached_property
    def _row(self) -> np.dtype:
        fields: list[tuple[str, object]] = [("verdict", "<u2"), ("is_empty", "?")]
        if self.evaluations:
            fields.append(("start", "<u4"))  # of what it shares with one, in characters
        if self.settings.dedup:
            fields.append(("digest", duplicates.DIGEST))
        if self.settings.dedup == "near":
            fields += [("has_words", "?"), ("signature", duplicates.SIGNATURE)]
        return np.dtype(fields, align=True)

    @cached_property
    def _index(self) -> EvaluationIndex | None:
        each = [texts() for texts in self.evaluations.values()]
        return EvaluationIndex(each) if each else None

    def _read(self, shard: Shard, advance: Advance | None = None) -> Iterator[str]:
        return read_shard(
            self.files, self.key, shard.number - 1, shard.total, advance, self.reading
        )

    def _examine_shard(self, shard: Shard, output: BinaryIO) -> _Examined:
        started, documents, crc32 = time.perf_counter(), 0, 0
        threads = min(self.threads or os.cpu_count() or 1, MOST_THREADS)
        with byte_progress("Cleaning", total_bytes(self.files) // shard.total) as advance:
            batches = in_batches(self._read(shard, advance), _BATCH_CHARACTERS)
            for rows in _in_order(partial(self._examine, self._index), batches, threads):
                output.write(content := rows.view(np.uint8).data)
                documents, crc32 = documents + len(rows), zlib.crc32(content, crc32)
        return _Examined(documents=documents, crc32=crc32, seconds=time.perf_counter() - started)

    def _examine(self, index: EvaluationIndex | None, texts: Sequence[str]) -> np.ndarray:
        rows = np.zeros(len(texts), self._row)
        rows["is_empty"] = [not text for text in texts]  # tokenising counts those
        if self.settings.dedup:
            rows["digest"] = duplicates.digests_of(texts)
        if index or self.settings.dedup == "near":
            words = Words.of(texts)
            if self.settings.dedup == "near":
                rows["has_words"] = np.diff(words.bounds) > 0
                rows["signature"] = duplicates.signatures_of(words)
            if index:
                found, evaluations, starts = index.find(words)
                rows["verdict"][found] = self._verdicts[next(iter(self.evaluations))] + evaluations
                rows["start"][found] = starts - np.cumsum([0, *(len(t) + 1 for t in texts)])[found]
        for number, text in enumerate(texts if self.settings.quality else ()):
            if text and (reason := quality.broken_rule(text)):
                rows["verdict"][number] = self._verdicts[reason]
        return rows

    def _decide(self, parts: Mapping[Shard, _Examined], folder: Path) -> Kept:
        started, bounds = time.perf_counter(), [0, *accumulate(p.documents for p in parts.values())]
        rows = self._joined(parts, folder) if bounds[-1] else np.zeros(0, self._row)
        verdicts, is_text = rows["verdict"].copy(), ~rows["is_empty"]
        originals = self._mark_copies(rows, verdicts, is_text)
        counts = np.bincount(verdicts, minlength=len(self._verdicts) + 1).tolist()
        shown = {
            reason: np.flatnonzero(verdicts == verdict)[:_EXAMPLES].tolist()
            for reason, verdict in self._verdicts.items()
        }
        starts = {
            number: int(rows["start"][number]) if reason in self.evaluations else 0
            for reason, numbers in shown.items()
            for number in numbers
        }
        starts |= {originals[number]: 0 for number in starts if number in originals}
        excerpts = dict(self._excerpts(starts, bounds))
        rules = [
            Rule(
                reason=reason,
                dropped=counts[verdict],
                examples=[
                    Example(**dict(excerpts[n]), original=excerpts.get(originals.get(n, -1)))
                    for n in shown[reason]
                ],
            )
            for reason, verdict in self._verdicts.items()
        ]
        seconds = sum(part.seconds for part in parts.values()) + time.perf_counter() - started
        cleaned = Cleaned(documents=len(rows), rules=rules, seconds=seconds)
        if cleaned.dropped and verdicts[is_text].all():
            raise UserError(
                f"data.clean leaves nothing of {name_files(self.files)}. It drops "
                f"{cleaned.describe()}. Turn that off, or check the source and `evaluate`."
            )
        return Kept(cleaned, bounds, as_bits(verdicts == _KEPT))

    def _joined(self, shards: Iterable[Shard], folder: Path) -> np.ndarray:
        """Mapped from a file, so that the rows need not fit the memory."""
        path = folder / "shards" / "joined"
        with writing_to(path), path.open("wb") as joined:
            for shard in shards:
                with _rows_path(shard, folder).open("rb") as rows:
                    shutil.copyfileobj(rows, joined, _COPIED_BYTES)
        return np.asarray(np.memmap(path, self._row, "r"))

    def _mark_copies(
        self, rows: np.ndarray, verdicts: np.ndarray, is_text: np.ndarray
    ) -> dict[int, int]:
        """In `verdicts`. Returns the originals of those that serve as examples."""
        examples: dict[int, int] = {}
        for reason in (reason for reason in (EXACT, NEAR) if reason in self._verdicts):
            takes_part = (verdicts == _KEPT) & (is_text if reason == EXACT else rows["has_words"])
            numbers, similarity = np.flatnonzero(takes_part), self.settings.similarity
            if reason == EXACT:
                originals = duplicates.exact_originals(rows["digest"], numbers)
            else:
                originals = duplicates.near_originals(rows["signature"], numbers, similarity)
            copies = np.flatnonzero(originals != duplicates.NO_ORIGINAL)
            verdicts[copies] = self._verdicts[reason]
            examples |= {int(copy): int(originals[copy]) for copy in copies[:_EXAMPLES]}
        return examples

    def _excerpts(
        self, starts: Mapping[int, int], bounds: Sequence[int]
    ) -> Iterator[tuple[int, Excerpt]]:
        """Of the documents in `starts`. A shard is read again only as far as it has one."""
        for shard, (first, stop) in zip(
            Shard.all_of(len(bounds) - 1), pairwise(bounds), strict=True
        ):
            last = max((number for number in starts if first <= number < stop), default=first - 1)
            for number, text in enumerate(islice(self._read(shard), last + 1 - first), first):
                if (start := starts.get(number)) is not None:
                    end = start + _EXCERPT_CHARACTERS
                    before, after = ("\u2026" if cut else "" for cut in (start, end < len(text)))
                    yield (
                        number,
                        Excerpt(document=number + 1, text=before + text[start:end] + after),
                    )


def _rows_path(shard: Shard, folder: Path) -> Path:
    return folder / "shards" / f"{shard}.rows"


def _crc32_of(path: Path) -> int:
    crc32 = 0
    with path.open("rb") as stream:
        while block := stream.read(_COPIED_BYTES):
            crc32 = zlib.crc32(block, crc32)
    return crc32


def _in_order(
    examine: Callable[[list[str]], np.ndarray], batches: Iterable[list[str]], threads: int
) -> Iterator[np.ndarray]:
    """`Executor.map` would read all batches first."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[np.ndarray]] = deque()
        for batch in batches:
            pending.append(pool.submit(examine, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
