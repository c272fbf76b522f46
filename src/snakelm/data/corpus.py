"""From corpus files to token files, in batches of bounded size."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snakelm.console import say
from snakelm.data.documents import read_documents
from snakelm.data.encoders import choose_encoder
from snakelm.data.indexed import write_tokens
from snakelm.data.markers import CorpusFile, total_bytes
from snakelm.data.progress import byte_progress
from snakelm.data.tokenizer import AnyTokenizer
from snakelm.errors import UserError

_DOCUMENT_OVERHEAD = 64  # in characters, so that a batch of tiny documents is bounded too


@dataclass(frozen=True)
class Summary:
    encoder: str
    documents: int
    empty_documents: int  # left out
    tokens: int
    input_bytes: int  # as on the disk
    seconds: float

    @property
    def megabytes_per_second(self) -> float:
        return self.input_bytes / 1e6 / self.seconds


def tokenize_corpus(
    files: Sequence[CorpusFile],
    tokenizer: AnyTokenizer,
    prefix: Path,
    key: str = "text",
    append_end: bool = True,
) -> Summary:
    """Write PREFIX.bin and PREFIX.idx, with one sequence for each document that has tokens."""
    started = time.perf_counter()
    encoder, why_slow = choose_encoder(tokenizer)
    say(f"Tokenising with {encoder.name}" + (f", the slow way: {why_slow}" if why_slow else ""))
    input_bytes, documents = total_bytes(files), 0
    with (
        write_tokens(prefix, tokenizer.vocab_size) as writer,
        byte_progress("Tokenising", input_bytes) as advance,
    ):
        texts = (text for file in files for text in read_documents(file, key, advance))
        for batch in in_batches(texts, encoder.batch_characters):
            documents += len(batch)
            ids, lengths = encoder.encode(batch)
            lengths = lengths[lengths > 0]
            if append_end:
                ids, lengths = np.insert(ids, np.cumsum(lengths), tokenizer.end_id), lengths + 1
            writer.add_many(ids, lengths)
        if not writer.documents:
            others = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
            raise UserError(f"there is no text in {files[0].name}{others}. Check the source.")
    empty, seconds = documents - writer.documents, time.perf_counter() - started
    say(
        f"Wrote {writer.tokens:,} tokens of {writer.documents:,} documents to {prefix}.bin "
        f"in {seconds:.1f} s" + (f"; left out {empty:,} empty" if empty else "")
    )
    return Summary(encoder.name, writer.documents, empty, writer.tokens, input_bytes, seconds)


def in_batches(texts: Iterable[str], characters: int, multiple: int = 1) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + _DOCUMENT_OVERHEAD
        if size >= characters and len(batch) % multiple == 0:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
