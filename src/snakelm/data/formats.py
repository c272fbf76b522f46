"""Which format a corpus file has: by its content, and by its name where content cannot tell."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice

from snakelm.data.charsets import HEAD_BYTES, Text
from snakelm.errors import UserError

DELIMITERS = {"CSV": ",", "TSV": "\t", "CSV with semicolons": ";"}

_COLUMNAR = {
    "Parquet": rb"PAR1[\x15\x00-\x08]",
    "Arrow": rb"ARROW1\0\0|\xff\xff\xff\xff...\0",
}
_UNREADABLE = {
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "is packed by 7z, rar or lz4. Unpack it yourself",
    rb"%PDF-\d": "is a PDF. Extract its text, or leave it out",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself: git lfs pull",
    rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}": (
        "may be UTF-16 without a BOM. Set data.encoding or --encoding to utf-16-le or utf-16-be"
    ),
}
_EXTENSION = re.compile(r"\.(\w+?)(?:\.(?:xz|gz|bz2|zst))?$")
_PROSE = ("txt", "md", "html", "htm")
_OBJECT = re.compile(rb'\s*\{\s*"')
_ARRAY = re.compile(rb'\s*\[\s*\{\s*"')
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"(\w[\w .:/-]{0,40})?")


def format_of(text: Text, columns: Sequence[str]) -> str:
    """Parquet, Arrow, JSONL, JSON, text or one of `DELIMITERS`. Nothing else passes for text."""
    for kind, signature in _COLUMNAR.items():
        if re.match(signature, text.raw_start, re.DOTALL):
            return kind
    start = text.start()
    extension = match[1] if (match := _EXTENSION.search(text.name.lower())) else ""
    if _OBJECT.match(start):
        return "JSONL"
    if _ARRAY.match(start) or (extension == "json" and start.lstrip().startswith(b"[")):
        return "JSON"
    _refuse_unreadable(text, start, extension)
    lines = start.splitlines()
    if extension in ("json", "jsonl", "ndjson") or (
        extension not in _PROSE and 2 * sum(line.startswith(b'{"') for line in lines) > len(lines)
    ):
        return "JSONL"
    if table := _table_format(start, extension, columns):
        return table
    if b"\0" in start[:4096]:
        raise UserError(
            f"{text.name} is neither text nor JSONL, nor a table. Leave it out, with a narrower "
            "glob in data.source or data.members."
        )
    return "text"


def _refuse_unreadable(text: Text, start: bytes, extension: str) -> None:
    for signature, problem in _UNREADABLE.items():
        if re.match(signature, start):
            raise UserError(f"{text.name} {problem}.")
    if _WEB_PAGE.match(start) and extension not in _PROSE:
        raise UserError(
            f"{text.name} is a web page, perhaps a login or a preview. Give the address of the "
            "file itself."
        )
    if extension in ("parquet", "arrow") and not _table_format(start, "", []):
        raise UserError(
            f"{text.name} does not begin as {extension.title()} does. Download or copy it again."
        )


def _table_format(start: bytes, extension: str, columns: Sequence[str]) -> str | None:
    samples = {kind: _first_rows(start, delimiter) for kind, delimiter in DELIMITERS.items()}
    headers = {kind: rows[0] if rows else [] for kind, rows in samples.items()}
    has_columns = {
        kind: bool(columns) and set(columns) <= {name.strip() for name in header}
        for kind, header in headers.items()
    }
    kind = max(
        DELIMITERS,
        key=lambda kind: (has_columns[kind], len(headers[kind]), kind.lower() == extension),
    )
    header, rows = headers[kind], samples[kind][1:]
    if extension in ("csv", "tsv"):
        return kind
    if len(header) < 2:
        return None
    alike = sum(len(row) == len(header) for row in rows)
    if has_columns[kind]:
        return kind if 2 * alike >= len(rows) else None
    # A table without the column: say so, instead of training on it as one text.
    is_regular = alike == len(rows) > 1 and all(map(_COLUMN_NAME.fullmatch, header))
    return kind if is_regular and all(header[1:]) and extension not in _PROSE else None


def _first_rows(start: bytes, delimiter: str) -> list[list[str]]:
    lines = io.StringIO(start.decode("utf-8", "replace").replace("\0", " ").lstrip("\r\n"), "")
    rows = list(islice(filter(None, csv.reader(lines, delimiter=delimiter)), 20))
    return rows[:-1] if len(start) > HEAD_BYTES - 4 and len(rows) > 1 else rows  # may be cut
