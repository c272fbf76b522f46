"""Records in CSV and TSV, under a header line."""

import codecs
import csv
from collections.abc import Iterator
from typing import BinaryIO

from snakelm.data import limits
from snakelm.data.charsets import Text
from snakelm.data.compression import Advance
from snakelm.data.fields import BadRecord, Fields, Texts
from snakelm.data.formats import is_spaced
from snakelm.data.reading import Portion
from snakelm.errors import UserError

_REPEATED_HEADER = "repeated header"


def delimited_rows(
    text: Text, fields: Fields, portion: Portion, advance: Advance, delimiter: str
) -> Iterator[Texts]:
    start, stop = portion.offsets(text.size)
    is_quoted = delimiter != "\t" or not _has_bare_quotes(text)
    if not is_quoted and not portion.start:
        fields.tally.doubt(
            text.name,
            "each line is a full row, so quotes were read as ordinary characters. If they enclose "
            "fields, save the table as CSV",
        )
    with text.open(advance) as content:
        rows = _Rows(content, text.name, delimiter, is_quoted, is_spaced(text.start(), delimiter))
        try:
            if not (header := [_column_name(name) for name in next(rows, [])]):
                return
            header_line = rows.last_line.rstrip(b"\r\n")
            if "\ufffd" in "".join(header) and not set(fields.names) <= set(header):
                bad = fields.undecodable()
                raise UserError(f"{rows.place}: {bad.problem}. {bad.remedy}.")
            fields.check_header(rows.place, header)
            places = {name: header.index(name) for name in fields.names}
            for row in rows:
                if rows.offset >= stop:
                    return
                if rows.offset < start:
                    continue
                line = rows.last_line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
                if line == header_line and not rows.spans_lines:  # left by joining files
                    fields.tally.dropped[_REPEATED_HEADER] += 1
                    fields.tally.examples.setdefault(_REPEATED_HEADER, rows.place)
                    continue
                try:
                    _check_width(row, header)
                    record = {name: row[at].encode("latin-1") for name, at in places.items()}
                    yield fields.mended(fields.texts(record))
                except BadRecord as bad:
                    fields.reject(rows.place, bad)
        except csv.Error as error:  # after a stray quote, nobody knows where rows end
            raise UserError(f"{rows.place}: {_explain(error)}.") from None


def _column_name(name: str) -> str:
    return name.encode("latin-1").decode("utf-8", "replace").strip()


def _check_width(row: list[str], header: list[str]) -> None:
    if len(row) != len(header):
        raise BadRecord(
            "wrong number of fields",
            f"the header has {len(header)} fields, and this row {len(row)}",
            "Put quotes around a field that holds a separator or a line break",
        )


def _explain(error: csv.Error) -> str:
    if "end of data" in str(error):
        return "a quote is never closed. The file may be cut off; copy it again, or mend the row"
    if "new-line" in str(error):
        return "a carriage return outside quotes. End lines with LF or CRLF, or quote the field"
    return f'not a valid row ({error}). Within a quoted field, write a quote as ""'


def _has_bare_quotes(text: Text) -> bool:
    """Spreadsheets quote TSV's fields as CSV's; to other programs a quote is only a character."""
    numeric: set[int] = set()
    with text.open() as content:
        rows = _Rows(content, text.name, "\t", is_quoted=True)
        try:
            columns, joins_lines = set(range(len(next(rows, [])))), False
            for row in rows:
                joins_lines |= rows.spans_lines and len(row) > 1
                columns &= _numbers(row)
            if not joins_lines:
                return False
            numeric = columns
        except csv.Error:
            if rows.is_cut_off:
                return False
    with text.open() as content:  # is each line a row, with numbers where the others have them?
        rows = _Rows(content, text.name, "\t", is_quoted=False)
        try:
            header = next(rows, [])
            return all(
                len(row) == len(header) and (row == header or numeric <= _numbers(row))
                for row in rows
            )
        except csv.Error:
            return False


def _numbers(row: list[str]) -> set[int]:
    return {at for at, cell in enumerate(row) if cell.isdigit()}


class _Rows:
    """The rows that are not blank. Fields are bytes spelt in Latin-1, so any may hold anything."""

    def __init__(
        self, content: BinaryIO, name: str, delimiter: str, is_quoted: bool, is_spaced: bool = False
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.RECORD_BYTES - 1))
        self._reader = csv.reader(
            self._lines(content),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=is_spaced,
            strict=True,
        )
        self._name, self._position, self.last_line = name, 0, b""
        self.offset, self._line = 0, 1  # where the latest row starts
        self.is_cut_off = False

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    @property
    def spans_lines(self) -> bool:
        return self._reader.line_num > self._line

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> list[str]:
        while True:
            self.offset, self._line = self._position, self._reader.line_num + 1
            row = next(self._reader)
            if self.last_line.strip():
                return row

    def _lines(self, content: BinaryIO) -> Iterator[str]:
        while line := content.readline(limits.RECORD_BYTES + 1):
            self.last_line = line if self._position else line.removeprefix(codecs.BOM_UTF8)
            self._position += len(line)
            if self._position - self.offset > limits.RECORD_BYTES:
                raise limits.too_long(self.place)
            yield self.last_line.decode("latin-1")
        self.is_cut_off = not self.last_line.endswith(b"\n")
