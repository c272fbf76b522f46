"""Which format a corpus file has: by its content, and by its name where content cannot tell."""

import csv
import io
import json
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
_RECORDS = ("json", "jsonl", "ndjson", "csv", "tsv", "parquet", "arrow")
_PROSE = ("txt", "md", "html", "htm")
_OBJECT = re.compile(rb'\s*\{\s*"')
_ARRAY = re.compile(rb'\s*\[\s*\{\s*"')
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_STRINGS = re.compile(rb'\s*\[\s*"(?:[^"\\\n]|\\.)*(?:"\s*(?:,\s*"|\])|\\?\Z)')
_IDENTIFIER = re.compile(r"\w([\w.-]{0,40}\w)?")
_COLUMN_NAME = re.compile(r"\w[\w .:/()%#-]{0,40}")
_USUAL_COLUMN = re.compile(r"(\w+_)?(id|index|label|text|content|body|title|url)", re.IGNORECASE)


def format_of(text: Text, columns: Sequence[str], forced: str | None = None) -> str:
    """Parquet, Arrow, JSONL, JSON, text or one of `DELIMITERS`. Nothing else passes for text."""
    for kind, signature in _COLUMNAR.items():
        if re.match(signature, text.raw_start, re.DOTALL):
            return kind
    start, extension = text.start(), _extension(text.name)
    if forced == "csv":
        return _likeliest_table(start, forced, columns, ["CSV", "CSV with semicolons"])[0]
    if forced:
        return forced if forced == "text" else forced.upper()
    if _OBJECT.match(start):
        return "JSONL"
    if _is_array(start, extension):
        return "JSON"
    _refuse_unreadable(text, start, extension)
    if extension in ("json", "jsonl", "ndjson") or (
        extension not in _PROSE and _is_mostly_objects(start)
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


def is_named_as_records(name: str) -> bool:
    return _extension(name) in _RECORDS


def resembles_records(text: Text, columns: Sequence[str]) -> bool:
    """Whether a file that is text by its name would be records without it."""
    start = text.start()
    is_json = _is_array(start, "") and not _has_words_after_array(start)
    return is_json or _is_mostly_objects(start) or bool(_table_format(start, "", columns))


def is_spaced(start: bytes, delimiter: str) -> bool:
    """Whether the header has a space after each separator, as in `id, text`."""
    header = start.lstrip(b"\r\n").partition(b"\n")[0]
    separators = header.count(delimiter.encode())
    return delimiter != "\t" and 0 < separators == header.count(f"{delimiter} ".encode())


def _extension(name: str) -> str:
    return match[1] if (match := _EXTENSION.search(name.lower())) else ""


def _is_array(start: bytes, extension: str) -> bool:
    if extension == "json":
        return start.lstrip().startswith(b"[")
    if _ARRAY.match(start):
        return extension not in _PROSE or not _has_words_after_array(start)
    is_strings = extension not in (*_PROSE, *_RECORDS) and _STRINGS.match(start)
    return bool(is_strings) and not _has_words_after_array(start)


def _has_words_after_array(start: bytes) -> bool:
    text = start.decode("utf-8", "replace").lstrip()
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
    except (ValueError, RecursionError):  # longer than the sample, or broken
        return False
    return text[end:].lstrip("\ufeff \t\r\n")[:1] not in ("", "[")


def _is_mostly_objects(start: bytes) -> bool:
    lines = [line for line in start.splitlines() if line and not line.startswith((b"#", b"//"))]
    return 2 * sum(line.startswith(b'{"') for line in lines) > len(lines)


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
    kind, header, rows = _likeliest_table(start, extension, columns, list(DELIMITERS))
    if extension in ("csv", "tsv"):
        return kind
    if len(header) < 2 or not rows:
        return None
    names = header if header[0] else header[1:]  # pandas leaves its index unnamed
    alike = sum(len(row) == len(header) for row in rows)
    if len(start) > HEAD_BYTES - 4 and len(rows) == 1 and len(rows[0]) < len(header):
        alike, rows = 0, []  # the sample ends within the first row
    has_columns = bool(columns) and set(columns) <= set(header)
    is_tidy = alike == len(rows) and all(map(_IDENTIFIER.fullmatch, names))
    is_like_prose = is_spaced(start, DELIMITERS[kind])
    if extension in _PROSE:
        return kind if has_columns and is_tidy and not is_like_prose else None
    if is_like_prose and not all(map(_IDENTIFIER.fullmatch, names)):
        return None
    if has_columns:
        return kind if 2 * alike >= len(rows) else None
    # A table without the column: say so, instead of training on it as one text.
    if alike < len(rows) or not all(map(_COLUMN_NAME.fullmatch, names)):
        return None
    has_numbers = len(rows) > 1 and any(
        not name.isdigit() and all(cell.strip().isdigit() for cell in cells)
        for name, *cells in zip(header, *rows, strict=True)
    )
    return kind if has_numbers or any(map(_USUAL_COLUMN.fullmatch, names)) else None


def _likeliest_table(
    start: bytes, extension: str, columns: Sequence[str], kinds: Sequence[str]
) -> tuple[str, list[str], list[list[str]]]:
    """Its kind, header and first rows."""
    samples = {kind: _first_rows(start, DELIMITERS[kind]) or [[]] for kind in kinds}
    headers = {kind: [name.strip() for name in rows[0]] for kind, rows in samples.items()}

    def likelihood(kind: str) -> tuple[bool, int, bool]:
        return set(columns) <= set(headers[kind]), len(headers[kind]), kind.lower() == extension

    kind = max(kinds, key=likelihood)
    return kind, headers[kind], samples[kind][1:]


def _first_rows(start: bytes, delimiter: str) -> list[list[str]]:
    lines = io.StringIO(start.decode("utf-8", "replace").replace("\0", " ").lstrip("\r\n"), "")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced(start, delimiter))
    rows = list(islice(filter(None, reader), 20))
    is_cut = len(start) > HEAD_BYTES - 4 and len(rows) > 2
    return rows[:-1] if is_cut else rows
