"""Chosen text columns of a file of records: JSONL or Parquet, known by its content."""

import codecs
from collections.abc import Iterator, Sequence

import orjson

from snakelm.data.compression import Advance, damaged, head, open_content
from snakelm.data.documents import numbered_lines, parse_unusual_line
from snakelm.data.markers import CorpusFile
from snakelm.data.tokenizer import replace_surrogates
from snakelm.errors import UserError

_PARQUET_ROWS = 256  # read at a time

# Each column's name, by the setting that chose it.
Columns = dict[str, str]


def read_records(file: CorpusFile, columns: Columns, advance: Advance) -> Iterator[Sequence[str]]:
    """Each record's texts, in the order of `columns`. A null is an empty text."""
    start = head(file, 4096)
    if start.startswith(b"PAR1"):
        return _parquet_records(file, columns, advance)
    if start.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"{", b""):
        return _json_records(file, columns, advance)
    raise UserError(
        f"{file.name} is neither Parquet nor JSONL in UTF-8. Convert it, or leave it out. "
        "To make pairs from plain documents, set data.pairs.lead_sentences."
    )


def _json_records(file: CorpusFile, columns: Columns, advance: Advance) -> Iterator[Sequence[str]]:
    with open_content(file, advance) as content:
        for number, line in numbered_lines(content, file.name):
            try:
                record, is_clean = orjson.loads(line), True
            except orjson.JSONDecodeError:
                if not line.removeprefix(codecs.BOM_UTF8).strip():
                    continue
                record, is_clean = None, False
            if not isinstance(record, dict):
                record = parse_unusual_line(line, file.name, number)
            place = f"{file.name}, line {number}"
            _require_columns(place, columns, list(record))
            texts = [_as_text(record[name], name, place) for name in columns.values()]
            yield texts if is_clean else [replace_surrogates(text) for text in texts]


def _parquet_records(
    file: CorpusFile, columns: Columns, advance: Advance
) -> Iterator[Sequence[str]]:
    import pyarrow
    import pyarrow.parquet

    names, size, row, reported = list(columns.values()), file.path.stat().st_size, 0, 0
    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            _require_columns(file.name, columns, table.schema_arrow.names)
            for batch in table.iter_batches(_PARQUET_ROWS, columns=list(dict.fromkeys(names))):
                for record in batch.to_pylist():
                    row += 1
                    yield [_as_text(record[n], n, f"{file.name}, row {row}") for n in names]
                read = size * row // table.metadata.num_rows
                advance(read - reported)
                reported = read
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file.name, str(error).strip().rstrip(".")) from None


def _require_columns(place: str, columns: Columns, present: list[str]) -> None:
    for setting, name in columns.items():
        if name not in present:
            raise UserError(
                f"{place}: no column {name!r} among {present[:20]}. Name one with {setting}."
            )


def _as_text(value: object, column: str, place: str) -> str:
    if not isinstance(value, str | None):
        raise UserError(
            f"{place}: {column!r} should be a string, not {repr(value)[:40]}. "
            "Mend the record, or name another column."
        )
    return value or ""
