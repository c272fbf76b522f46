"""From corpus files to token files, in batches of bounded size: at once, or shard by shard."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from snakelm.core.bars import byte_progress
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.data.markers import CorpusFile, name_files, sole_writer, total_bytes
from snakelm.data.readers.documents import read_shard
from snakelm.data.readers.reading import Reading, Tally
from snakelm.data.tokens.cleaned import Kept
from snakelm.data.tokens.indexed import TokenFile, TokenWriter, write_tokens
from snakelm.data.tokens.shards import Shard
from snakelm.data.tokens.summary import EMPTY, Tokenised
from snakelm.tokenizers.encoders import Encoder, choose_encoder
from snakelm.tokenizers.tokenizer import AnyTokenizer

T = TypeVar("T")

_DOCUMENT_OVERHEAD = 64  # in characters, so that a batch of tiny documents is bounded too


@dataclass(frozen=True)
class Tokenising:
    """A corpus with all that determines its token files. Each document is one sequence."""

    files: Sequence[CorpusFile]
    tokenizer: AnyTokenizer
    key: str = "text"
    append_end: bool = True
    reading: Reading = field(default_factory=Reading)
    checksums: bool = False  # kept beside the files, and beside each shard
    start_ids: tuple[int, ...] = ()  # go before each document
    kept: Kept | None = None  # by cleaning

    unit: ClassVar[str] = "documents"

    def write(
        self, prefix: Path, shards: int = 1, folder: Path | None = None, record: bool = False
    ) -> Tokenised:
        """Write PREFIX.bin and PREFIX.idx, which are the same for any number of shards.

        Shards that `folder` has already are used. It is removed at the end. With `record`,
        what is returned is also kept beside the files.
        """
        folder = folder or prefix.with_name(f".{prefix.name}.shards")
        parts = [self.write_shard(shard, folder) for shard in Shard.all_of(shards) if shards > 1]
        with write_tokens(prefix, self.tokenizer.vocab_size, self.checksums) as writer:
            for shard in Shard.all_of(len(parts)):
                writer.add_files(folder / str(shard))
            made = _added_up(parts) if parts else self._encode(Shard(1, 1), writer)
            remarks = Tally(Counter(made.dropped), made.examples, made.replaced_surrogates)
            empty = remarks.dropped.pop(EMPTY, 0)
            if not writer.documents:
                raise UserError(f"{self.nothing_found()}\n{remarks.describe()}".strip())
            made.cleaned = self.kept.cleaned if self.kept else None
            if record:
                made.write(Tokenised.beside(prefix))
        shutil.rmtree(folder, ignore_errors=True)
        say(f"Wrote {prefix}.bin in {made.seconds:.1f} s", "detail")
        left_out = f"; left out {empty:,} empty" if empty else ""
        say(f"{made.tokens:,} tokens of {made.documents:,} {self.unit}{left_out}", "result")
        if notes := remarks.describe():
            say(notes)
        return made

    def write_shard(self, shard: Shard, folder: Path) -> Tokenised:
        """Unless it is there. Its record is written last, and stands for all of it."""
        prefix = folder / str(shard)
        with sole_writer(prefix):
            with suppress(UserError):  # it is missing or damaged
                made, tokens = Tokenised.read(Tokenised.beside(prefix)), TokenFile(prefix)
                tokens.check_damage(whole=True)  # the merged files get checksums of their own
                if made.tokens == len(tokens.tokens):
                    return made
            for leftover in folder.glob(f".{shard}.*.partial"):
                leftover.unlink()
            with write_tokens(prefix, self.tokenizer.vocab_size, self.checksums) as writer:
                made = self._encode(shard, writer)
            made.write(Tokenised.beside(prefix))
        say(f"Shard {shard.number} of {shard.total} has {made.tokens:,} tokens", "detail")
        return made

    def nothing_found(self) -> str:
        return f"there is no text in {name_files(self.files)}. Check the source."

    @cached_property
    def _encoder(self) -> Encoder:
        encoder, why = choose_encoder(self.tokenizer)
        if why:
            say(f"Tokenising with {encoder.name}, the slow way: {why}")
        else:
            say(f"Tokenising with {encoder.name}", "detail")
        return encoder

    def _encode(self, shard: Shard, writer: TokenWriter) -> Tokenised:
        """One batch is encoded while the next is read, and the one before is written."""
        started, encoder, tally = time.perf_counter(), self._encoder, Tally()
        seen = text_bytes = 0
        with (
            byte_progress("Tokenising", total_bytes(self.files) // shard.total) as advance,
            ThreadPoolExecutor(1) as background,
        ):
            place = shard.number - 1, shard.total
            read = self.kept.read_shard if self.kept else read_shard
            texts = read(self.files, self.key, *place, advance, self.reading, tally)
            pending = encoder.begin([], background)
            for batch in in_batches(texts, encoder.batch_characters // 2):
                seen += len(batch)
                previous, pending = pending, encoder.begin(batch, background)
                text_bytes += self._add(*previous(), writer)
            text_bytes += self._add(*pending(), writer)
        return Tokenised(
            encoder=encoder.name,
            documents=writer.documents,
            tokens=writer.tokens,
            text_bytes=text_bytes,
            dropped=tally.dropped + Counter({EMPTY: seen - writer.documents}),
            examples=tally.examples,
            replaced_surrogates=tally.replaced_surrogates,
            seconds=time.perf_counter() - started,
        )

    def _add(self, ids: np.ndarray, lengths: np.ndarray, size: int, writer: TokenWriter) -> int:
        ids, lengths = ids.astype(writer.dtype), lengths[lengths > 0]
        for start in reversed(self.start_ids):
            ids, lengths = np.insert(ids, np.cumsum(lengths) - lengths, start), lengths + 1
        if self.append_end:
            ids, lengths = np.insert(ids, np.cumsum(lengths), self.tokenizer.end_id), lengths + 1
        writer.add(ids, lengths)
        return size


def _added_up(shards: Sequence[Tokenised]) -> Tokenised:
    return Tokenised(
        encoder=shards[0].encoder,
        documents=sum(shard.documents for shard in shards),
        tokens=sum(shard.tokens for shard in shards),
        text_bytes=sum(shard.text_bytes or 0 for shard in shards),
        dropped=sum((Counter(shard.dropped) for shard in shards), Counter()),
        examples={k: v for shard in reversed(shards) for k, v in shard.examples.items()},
        replaced_surrogates=sum(shard.replaced_surrogates for shard in shards),
        seconds=sum(shard.seconds for shard in shards),
    )


def in_batches(
    texts: Iterable[T], characters: int, multiple: int = 1, size: Callable[[Any], int] = len
) -> Iterator[list[T]]:
    batch, filled = [], 0
    for text in texts:
        batch.append(text)
        filled += size(text) + _DOCUMENT_OVERHEAD
        if filled >= characters and len(batch) % multiple == 0:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
