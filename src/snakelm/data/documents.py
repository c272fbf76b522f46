"""The documents in a corpus file: one a line in JSONL, or the whole of a text file."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from snakelm.data.compression import Advance, head, open_content
from snakelm.data.markers import CorpusFile
from snakelm.data.tokenizer import replace_surrogates
from snakelm.errors import UserError

_LONGEST_DOCUMENT_BYTES = 1 << 30  # a document is encoded in one piece
_COMPRESSED = r"(\.(xz|gz|bz2|zst))?$"
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)" + _COMPRESSED, re.IGNORECASE)
_TABLE_NAME = re.compile(r"\.(csv|tsv|parquet|arrow)" + _COMPRESSED, re.IGNORECASE)
_JSON_START = re.compile(rb'\s*\{\s*"')
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_JSONL = 'one JSON object a line, as in {"text": "..."}'


def read_documents(file: CorpusFile, key: str, advance: Advance | None = None) -> Iterator[str]:
    """Each document's text, empty ones too. `key` is the field that holds it in JSONL."""
    start = head(file, 4096)
    is_jsonl = _is_jsonl(file.name, start.removeprefix(codecs.BOM_UTF8))
    with open_content(file, advance) as content:
        if start.startswith(codecs.BOM_UTF8):
            content.read(len(codecs.BOM_UTF8))
        if is_jsonl:
            yield from _json_lines(content, file.name, key)
        else:
            yield _whole_text(content, file.name)


def _is_jsonl(name: str, start: bytes) -> bool:
    """Whether this is JSONL rather than text. What is neither must not pass for text."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{name} is UTF-16. Convert it: iconv -f UTF-16 -t UTF-8")
    if _JSON_START.match(start):
        return True
    if _TABLE_NAME.search(name):
        raise UserError(f"{name} is a table, which cannot be read. Convert it to {_JSONL}.")
    if b"\0" in start:
        raise UserError(
            f"{name} is neither text nor JSONL. Leave it out, with a narrower glob in "
            "data.source or data.members."
        )
    if _WEB_PAGE.match(start) and not name.lower().endswith((".html", ".htm", ".txt")):
        raise UserError(
            f"{name} is a web page, perhaps a login or a preview. Give the address of the file "
            "itself."
        )
    return bool(_JSON_NAME.search(name))


def _whole_text(content: BinaryIO, name: str) -> str:
    data = bytearray()
    while block := content.read(1 << 20):
        data += block
        if len(data) > _LONGEST_DOCUMENT_BYTES:
            raise _too_long(name)
    return _decode(data, name, first_line=1).replace("\r\n", "\n")


def numbered_lines(content: BinaryIO, name: str) -> Iterator[tuple[int, bytes]]:
    lines = iter(lambda: content.readline(_LONGEST_DOCUMENT_BYTES + 1), b"")
    for number, line in enumerate(lines, 1):
        if len(line) > _LONGEST_DOCUMENT_BYTES:
            raise _too_long(f"{name}, line {number}")
        yield number, line


def _json_lines(content: BinaryIO, name: str, key: str) -> Iterator[str]:
    for number, line in numbered_lines(content, name):
        try:
            text = orjson.loads(line)[key]
        except (orjson.JSONDecodeError, KeyError, TypeError):
            text = None
        if isinstance(text, str):
            yield text
        elif not line.isspace():
            yield _unusual_line(line, name, number, key)


def parse_unusual_line(line: bytes, name: str, number: int) -> dict[str, Any]:
    """What orjson refuses and Megatron accepts (NaN, lone surrogates), or else what is wrong."""
    place = f"{name}, line {number}"
    text = _decode(line, name, number).removeprefix("\ufeff")  # left by joining files
    try:
        record = json.loads(text, parse_int=float)  # `int` refuses very long numbers
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        cut_off = "" if line.endswith(b"\n") else " The file may be cut off."
        raise UserError(
            f"{place}, column {error.pos + 1}: not JSON ({reason}).{cut_off} "
            f"Mend or remove the line; there should be {_JSONL}."
        ) from None
    except RecursionError:
        raise UserError(f"{place}: nested too deeply. Mend or remove the line.") from None
    if not isinstance(record, dict):
        raise UserError(f"{place}: not a JSON object. There should be {_JSONL}.")
    return record


def _unusual_line(line: bytes, name: str, number: int, key: str) -> str:
    place, record = f"{name}, line {number}", parse_unusual_line(line, name, number)
    if key not in record:
        raise UserError(
            f"{place}: no field {key!r} among {list(record)[:20]}. Mend the line, or name the "
            "field that holds the text with data.text_key or --json-keys."
        )
    if not isinstance(record[key], str):
        raise UserError(
            f"{place}: {key!r} should be a string, not {json.dumps(record[key])[:40]}. "
            "Mend or remove the line."
        )
    return replace_surrogates(record[key])


def _decode(data: bytes | bytearray, name: str, first_line: int) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise UserError(
            f"{name}, line {line}: not UTF-8 (byte {data[error.start]:#04x}). "
            "Convert the file: iconv -f ITS_ENCODING -t UTF-8"
        ) from None


def _too_long(place: str) -> UserError:
    return UserError(f"{place}: a document may have 1 GiB at most. Split it, into {_JSONL}.")
