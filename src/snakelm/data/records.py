"""The chosen texts of each record in a corpus file, whatever its format."""

import codecs
from collections.abc import Iterator

from snakelm.data import limits
from snakelm.data.charsets import Text
from snakelm.data.compression import Advance
from snakelm.data.delimited import delimited_rows
from snakelm.data.fields import Fields, Texts
from snakelm.data.formats import DELIMITERS, format_of, is_named_as_records, resembles_records
from snakelm.data.json_records import json_array, json_lines
from snakelm.data.markers import CorpusFile
from snakelm.data.reading import WHOLE, Portion
from snakelm.errors import UserError


def read_records(
    file: CorpusFile, fields: Fields, advance: Advance, portion: Portion = WHOLE
) -> Iterator[Texts]:
    """Each record's texts, in the order of `fields`. A text file is one record of one text."""
    text = Text(file, fields.reading.encoding)
    kind = format_of(text, fields.names, fields.reading.format)
    if not portion.start:
        _note(text, kind, fields)
    try:
        yield from _records(text, kind, fields, portion, advance)
    except UserError as error:
        is_certain = fields.reading.format or is_named_as_records(file.name)
        if is_certain or kind in ("Parquet", "Arrow", "text"):
            raise
        raise UserError(
            f"{error} The file was taken for {kind}. If it is plain text, set data.format: text "
            "or pass --format text."
        ) from None


def _note(text: Text, kind: str, fields: Fields) -> None:
    tally = fields.tally
    tally.formats[kind] += 1
    if text.may_be_utf8 and kind not in ("Parquet", "Arrow"):
        tally.doubt(
            text.name,
            f"read as {text.encoding}, but also valid UTF-8. If it is UTF-8, leave out "
            "data.encoding or --encoding, or save it with a BOM",
        )
    if kind != "text" or fields.reading.format:
        return
    remedy = "Name the format with data.format or --format"
    if resembles_records(text, fields.names):
        tally.doubt(text.name, f"read as one plain text, but looks like records. {remedy}")
    elif (key := fields.names[0]) != "text":
        tally.doubt(text.name, f"read as one plain text, with no column {key!r}. {remedy}")


def _records(
    text: Text, kind: str, fields: Fields, portion: Portion, advance: Advance
) -> Iterator[Texts]:
    if kind in ("Parquet", "Arrow"):
        from snakelm.data.columnar import arrow_rows, parquet_rows  # pyarrow is slow to import

        rows = parquet_rows if kind == "Parquet" else arrow_rows
        return rows(text.file, fields, portion, advance)
    if kind in DELIMITERS:
        return delimited_rows(text, fields, portion, advance, DELIMITERS[kind])
    reader = {"JSONL": json_lines, "JSON": json_array, "text": _whole_text}[kind]
    return reader(text, fields, portion, advance)


def _whole_text(text: Text, fields: Fields, portion: Portion, advance: Advance) -> Iterator[Texts]:
    if len(fields.names) > 1 and text.start().strip():
        raise UserError(
            f"{text.name} is neither Parquet nor JSONL, nor any other table. Convert it, or leave "
            "it out. To make pairs from plain documents, set data.pairs.lead_sentences."
        )
    if portion.start or len(fields.names) > 1:
        return
    data = bytearray()
    with text.open(advance) as content:
        while block := content.read(1 << 20):
            data += block
            if len(data) > limits.RECORD_BYTES:
                raise limits.too_long(text.name)
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    try:
        yield fields.mended((data.decode("utf-8", "surrogatepass").replace("\r\n", "\n"),))
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        fields.reject(f"{text.name}, line {line}", fields.undecodable())
