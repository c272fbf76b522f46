"""Records in JSON: one a line, or the elements of an array, each parsed by itself."""

import codecs
import json
import re
import shlex
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, BinaryIO

import orjson

from snakelm.data import limits
from snakelm.data.charsets import Text
from snakelm.data.compression import Advance
from snakelm.data.fields import BadRecord, Fields, Texts
from snakelm.data.reading import Portion
from snakelm.errors import UserError

_BLOCK_BYTES = 1 << 20
_STRUCTURE = re.compile(rb'["\[\]{},]')
_CONTENT = re.compile(rb"[^ \t\r\n]")
_LIST_OF_OBJECTS = re.compile(rb'("[^"\\\n]{1,60}")\s*:\s*\[\s*\{')
_QUOTE, _BACKSLASH = b'"\\'


class _NotJson(BadRecord):
    def __init__(self, error: json.JSONDecodeError) -> None:
        super().__init__("not JSON", f"not JSON ({error.msg.removesuffix(' at')})")
        self.offset, self.line = error.pos, error.lineno


def json_lines(text: Text, fields: Fields, portion: Portion, advance: Advance) -> Iterator[Texts]:
    start, stop = portion.offsets(text.size)
    key = fields.names[0] if len(fields.names) == 1 else None
    loads, longest = orjson.loads, limits.RECORD_BYTES
    position = max(0, start - 1)
    with text.open(advance, position) as content:
        lines = iter(partial(content.readline, longest + 1), b"")
        if start:  # the line that the byte before lies in is an earlier shard's
            position += len(next(lines, b""))
        lines_before = cache(partial(text.lines_before, position))  # only a fault is worth it
        for number, line in enumerate(lines, 1):
            if position >= stop:
                return
            position += len(line)
            if len(line) > longest:
                raise limits.too_long(f"{text.name}, line {lines_before() + number}")
            if key is not None:
                try:
                    value = loads(line)[key]
                except (orjson.JSONDecodeError, KeyError, TypeError):
                    value = None
                if type(value) is str:
                    yield (value,)
                    continue
            line = line.removeprefix(codecs.BOM_UTF8)  # also left by joining files
            try:
                if line and not line.isspace():
                    yield _texts(line, fields)
            except BadRecord as bad:
                place = f"{text.name}, line {lines_before() + number}"
                if isinstance(bad, _NotJson):
                    place += f", column {bad.offset + 1}"
                    bad.problem += "" if line.endswith(b"\n") else ". The file may be cut off"
                    bad.remedy = 'Each line should be one JSON object, as in {"text": "..."}'
                    if line.strip() == b"{":
                        advice = _unwrapping(text.start(), fields)
                        bad.remedy += advice or ". `jq -c .` puts indented objects on a line each"
                elif bad.reason == "missing column":
                    bad.remedy += _unwrapping(line, fields)
                fields.reject(place, bad)


def _unwrapping(data: bytes, fields: Fields) -> str:
    """Advice for records that lie in a list within one object, as in {"data": [...]}."""
    match = _LIST_OF_OBJECTS.search(data)
    if not match or json.dumps(fields.names[0]).encode() in data[: match.start()]:
        return ""
    key = match[1].decode("utf-8", "replace")
    path = f".{key[1:-1]}[]" if key.isascii() and key[1:-1].isidentifier() else f".[{key}][]"
    return (
        f". If the records are those under {key}, `jq -c {shlex.quote(path)}` makes JSONL of them"
    )


def json_array(text: Text, fields: Fields, portion: Portion, advance: Advance) -> Iterator[Texts]:
    start, stop = portion.offsets(text.size)
    with text.open(advance) as content:
        scanner = _ArrayScanner(content, text.name)
        for number, element in enumerate(scanner.elements(), 1):
            if scanner.offset >= stop:
                return
            try:
                if scanner.offset >= start:
                    yield _texts(element, fields, may_be_string=True)
            except _NotJson as bad:  # after a stray quote, nobody knows where records end
                raise UserError(
                    f"{text.name}, line {scanner.line + bad.line - 1}, record {number}: "
                    f"{bad.problem}. Mend it; a broken array cannot be read past that point."
                ) from None
            except BadRecord as bad:
                fields.reject(f"{text.name}, line {scanner.line}, record {number}", bad)


def _texts(data: bytes, fields: Fields, may_be_string: bool = False) -> Texts:
    def chosen(record: Any) -> Texts:
        if isinstance(record, dict):
            return fields.texts(record)
        if may_be_string and isinstance(record, str) and len(fields.names) == 1:
            return (record,)
        raise BadRecord("not an object", "not a JSON object")

    try:
        return chosen(orjson.loads(data))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise _too_deep() from None
    try:
        return fields.mended(chosen(_parse_leniently(data.decode("utf-8", "surrogatepass"))))
    except UnicodeDecodeError:
        pass
    try:  # bytes that are not UTF-8 do no harm in the other fields
        texts, without = (
            chosen(_parse_leniently(data.decode("utf-8", errors)))
            for errors in ("replace", "ignore")
        )
    except _NotJson:
        if not data.rstrip().endswith((b"}", b'"')):  # cut off within a character
            raise
        raise fields.undecodable() from None
    except BadRecord:
        raise fields.undecodable() from None
    if texts != without:
        raise fields.undecodable()
    return fields.mended(texts)


def _parse_leniently(data: str) -> Any:
    """Takes what orjson refuses and Megatron accepts: NaN, huge numbers, lone surrogates."""
    try:
        return json.loads(data, parse_int=float)  # `int` refuses very long numbers
    except json.JSONDecodeError as error:
        raise _NotJson(error) from None
    except RecursionError:
        raise _too_deep() from None


def _too_deep() -> BadRecord:
    return BadRecord("too deep", f"nested too deeply, where {limits.JSON_DEPTH:,} levels may be")


class _ArrayScanner:
    """Finds where elements end, holding one at a time. `offset` and `line` say where it starts."""

    def __init__(self, content: BinaryIO, name: str) -> None:
        self._content, self._name = content, name
        self._buffer = bytearray()
        self.offset, self.line = 0, 1

    def elements(self) -> Iterator[bytes]:
        while first := self._next_byte():  # several arrays, where files were joined
            if first != b"[":
                raise self._error("something follows the end of the array. Remove it")
            self._drop(1)
            while self._next_byte() != b"]":
                length, is_last = self._measure()
                yield bytes(self._buffer[:length])
                self._drop(length if is_last else length + 1)
            self._drop(1)

    def _measure(self) -> tuple[int, bool]:
        """The length of the next element, and whether the array ends after it."""
        position = depth = 0
        while True:
            if not (match := _STRUCTURE.search(self._buffer, position)):
                position = len(self._buffer)
                self._extend_element()
                continue
            mark, position = match[0], match.end()
            if mark == b'"':
                position = self._string_end(position)
            elif mark in b"[{":
                if (depth := depth + 1) > limits.JSON_DEPTH:
                    raise self._error(f"{_too_deep().problem}. Mend or remove the record")
            elif not depth and mark != b"}":
                return position - 1, mark == b"]"
            elif mark != b"," and (depth := depth - 1) < 0:
                raise self._error("not JSON (a } that closes nothing). Mend the record")

    def _string_end(self, position: int) -> int:
        buffer = self._buffer
        while True:
            if (quote := buffer.find(_QUOTE, position)) < 0:
                position = len(buffer)
                self._extend_element()
                continue
            position, before = quote + 1, quote - 1
            while buffer[before] == _BACKSLASH:
                before -= 1
            if (quote - before) % 2:
                return position

    def _next_byte(self) -> bytes:
        """The next one that is neither white space nor a BOM; empty at the end."""
        while True:
            match = _CONTENT.search(self._buffer)
            self._drop(match.start() if match else len(self._buffer))
            if len(self._buffer) < len(codecs.BOM_UTF8) and self._extend():
                continue
            if not self._buffer.startswith(codecs.BOM_UTF8):
                return bytes(self._buffer[:1])
            self._drop(len(codecs.BOM_UTF8))

    def _extend_element(self) -> None:
        if len(self._buffer) > limits.RECORD_BYTES:
            raise limits.too_long(f"{self._name}, line {self.line}")
        if not self._extend():
            raise self._error(
                "the array never ends. The file may be cut off, or this record lacks a quote or "
                "a bracket. Copy it again, or mend it"
            )

    def _extend(self) -> bool:
        block = self._content.read(_BLOCK_BYTES)
        self._buffer += block
        return bool(block)

    def _drop(self, count: int) -> None:
        self.offset += count
        self.line += self._buffer.count(b"\n", 0, count)
        del self._buffer[:count]

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._name}, line {self.line}: {problem}.")
