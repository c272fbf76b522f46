"""The texts that a model is scored on. Each is scored from token files. Imports no torch."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

from snakelm.config import DataConfig
from snakelm.core.bars import byte_progress
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.core.ranks import current_rank
from snakelm.data.markers import CorpusFile, name_files, total_bytes
from snakelm.data.readers.documents import read_documents
from snakelm.data.readers.reading import Reading, Tally
from snakelm.data.tokens.conversations import ChatTokenising
from snakelm.data.tokens.corpus import in_batches
from snakelm.data.tokens.indexed import TokenFile, write_tokens
from snakelm.data.tokens.packing import Conversations
from snakelm.data.tokens.pairs import tokenize_pairs
from snakelm.data.tokens.sampling import split_corpus, split_ranges
from snakelm.data.tokens.summary import EMPTY
from snakelm.tokenizers.encoders import ReferenceEncoder, choose_encoder
from snakelm.tokenizers.tokenizer import AnyTokenizer


@dataclass(frozen=True, kw_only=True)
class _Capped:
    """Only so much is taken, from the start."""

    max_tokens: int | None = None  # a document is cut there, and a pair or conversation kept whole
    max_documents: int | None = None


@dataclass(frozen=True)
class FileText(_Capped):
    """Files that have been fetched and unpacked."""

    files: Sequence[CorpusFile]
    data: DataConfig  # how to read them. Its source and its split do not count


@dataclass(frozen=True)
class TokenText(_Capped):
    """Token files from the model's own tokenizer, or a part of them."""

    prefix: Path
    documents: range | None = None  # or pairs, or conversations. None for all
    unit: str = "documents"  # as `DataConfig.unit`
    cuts: tuple[int, ...] = ()  # tokens at which a further document begins, as for `cut_at`
    # Of each document's own text. Without them, it may have start and end tokens, and is decoded.
    text_bytes: Sequence[int] | None = None
    skipped_records: int = 0

    def open(self) -> tuple[TokenFile, range]:
        tokens = TokenFile(self.prefix)
        if self.cuts:
            tokens, _ = tokens.cut_at(self.cuts)
        return tokens, range(
            _count(tokens, self.unit)
        ) if self.documents is None else self.documents


Text = FileText | TokenText


def held_out_for_test(prefix: Path, data: DataConfig, sample_tokens: int) -> TokenText | None:
    """The test share of a run's token files, if it has any. `sample_tokens` is `split_corpus`'s."""
    tokens, cuts = TokenFile(prefix), []
    if data.records:
        test = split_ranges(data.split_shares, _count(tokens, data.unit))[2]
    else:
        splits = split_corpus(tokens, data.split_shares, sample_tokens)
        test = range(splits.valid.stop, len(splits.tokens))
        if splits.is_cut:
            cuts = [len(splits.tokens.span(range(end))) for end in (splits.train.stop, test.start)]
    return TokenText(prefix, test, data.unit, tuple(cuts)) if test else None


def tokenised(text: FileText, tokenizer: AnyTokenizer, prefix: Path) -> TokenText:
    """Written to `prefix`. Documents are read only until they exceed a cap."""
    tokenise = _tokenised_records if text.data.records else _tokenised_documents
    made = tokenise(text, tokenizer, prefix)
    return replace(made, max_tokens=text.max_tokens, max_documents=text.max_documents)


def _tokenised_records(text: FileText, tokenizer: AnyTokenizer, prefix: Path) -> TokenText:
    data = text.data
    if data.chat:
        reading = Reading.of(data)
        chats = ChatTokenising(
            text.files, tokenizer, data.text_key, reading=reading, chat=data.chat
        )
        made = chats.write(prefix)
    else:
        made = tokenize_pairs(text.files, tokenizer, prefix, data)
    skipped = sum(count for reason, count in made.dropped.items() if reason != EMPTY)
    return TokenText(prefix, unit=data.unit, skipped_records=skipped)


def _tokenised_documents(text: FileText, tokenizer: AnyTokenizer, prefix: Path) -> TokenText:
    (encoder, _), reading, tally = choose_encoder(tokenizer), Reading.of(text.data), Tally()
    text_bytes, is_blank, key = array("q"), True, text.data.text_key
    with (
        write_tokens(prefix, tokenizer.vocab_size) as writer,
        byte_progress("Tokenising", total_bytes(text.files)) as advance,
    ):
        each = (read_documents(file, key, advance, reading, tally) for file in text.files)
        documents = (document for of_file in each for document in of_file)
        for batch in in_batches(documents, ReferenceEncoder.batch_characters):
            ids, lengths = encoder.encode(batch)
            writer.add(ids, lengths[lengths > 0])
            text_bytes.extend(len(d.encode()) for d, n in zip(batch, lengths, strict=True) if n)
            is_blank = is_blank and not any(map(str.strip, batch))
            has_more = writer.documents > (text.max_documents or inf)
            if not is_blank and (has_more or writer.tokens > (text.max_tokens or inf)):
                break
    if is_blank:
        problem = f"there is no text in {name_files(text.files)}. Check the source."
        raise UserError(f"{problem}\n{tally.describe()}".strip())
    if current_rank().index == 0:
        tally.log_files()
        if notes := tally.describe():
            say(notes)
    return TokenText(prefix, text_bytes=text_bytes, skipped_records=tally.dropped.total())


def _count(tokens: TokenFile, unit: str) -> int:
    if unit == "conversations":
        return len(Conversations(tokens, 0, cuts=False))
    return len(tokens) // 2 if unit == "pairs" else len(tokens)
