"""Records in CSV and TSV, under a header line."""

import codecs
import csv
from collections.abc import Iterator
from typing import BinaryIO

from snakelm.data import limits
from snakelm.data.charsets import Text
from snakelm.data.compression import Advance
from snakelm.data.fields import BadRecord, Fields, Texts
from snakelm.data.reading import Portion
from snakelm.errors import UserError


def delimited_rows(
    text: Text, fields: Fields, portion: Portion, advance: Advance, delimiter: str
) -> Iterator[Texts]:
    start, stop = portion.offsets(text.size)
    is_quoted = delimiter != "\t" or not _has_bare_quotes(text)
    with text.open(advance) as content:
        rows = _Rows(content, text.name, delimiter, is_quoted)
        try:
            if not (header := [_column_name(name) for name in next(rows, [])]):
                return
            if "\ufffd" in "".join(header) and not set(fields.names) <= set(header):
                bad = fields.undecodable()
                raise UserError(f"{rows.place}: {bad.problem}. {bad.remedy}.")
            fields.check_header(rows.place, header)
            places = {name: header.index(name) for name in fields.names}
            for row in rows:
                if rows.offset >= stop:
                    return
                try:
                    if rows.offset >= start:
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
    with text.open() as content:
        rows = _Rows(content, text.name, "\t", is_quoted=True)
        try:
            for _ in rows:
                pass
            return False
        except csv.Error:
            if rows.is_cut_off:
                return False
    with text.open() as content:
        try:
            return len(set(map(len, _Rows(content, text.name, "\t", is_quoted=False)))) == 1
        except csv.Error:
            return False


class _Rows:
    """The rows that are not blank. Fields are bytes spelt in Latin-1, so any may hold anything."""

    def __init__(self, content: BinaryIO, name: str, delimiter: str, is_quoted: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.RECORD_BYTES - 1))
        self._reader = csv.reader(
            self._lines(content),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        self._name, self._position, self._last_line = name, 0, b""
        self.offset, self._line = 0, 1  # where the latest row starts
        self.is_cut_off = False

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def __iter__(self) -> "_Rows":
        return self

    def __next__(self) -> list[str]:
        while True:
            self.offset, self._line = self._position, self._reader.line_num + 1
            row = next(self._reader)
            if self._last_line.strip():
                return row

    def _lines(self, content: BinaryIO) -> Iterator[str]:
        while line := content.readline(limits.RECORD_BYTES + 1):
            self._last_line = line if self._position else line.removeprefix(codecs.BOM_UTF8)
            self._position += len(line)
            if self._position - self.offset > limits.RECORD_BYTES:
                raise limits.too_long(self.place)
            yield self._last_line.decode("latin-1")
        self.is_cut_off = not self._last_line.endswith(b"\n")
