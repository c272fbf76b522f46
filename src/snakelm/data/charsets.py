"""A file's content as UTF-8, whatever compresses and encodes it."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from snakelm.config.data import known_encoding
from snakelm.data.compression import Advance, BlockReader, compression_of, head, open_content
from snakelm.data.markers import CorpusFile, total_bytes
from snakelm.errors import UserError
from snakelm.typed import announced_encoding

HEAD_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_SURE_SIGN_OF_UTF8 = 8  # continuation bytes, with none out of place


def _mark(error: Any) -> tuple[str, int]:
    """What cannot be decoded becomes the byte 0xff, which spoils its own record and no other."""
    return "\udcff", error.start + 1


codecs.register_error("snakelm.mark", _mark)


class Text:
    """Offsets count bytes of the UTF-8 form, which may begin with a BOM."""

    def __init__(self, file: CorpusFile, encoding: str | None) -> None:
        self.file, self.name = file, file.name
        self.raw_start = head(file, HEAD_BYTES)
        self.encoding, self.may_be_utf8 = _encoding_of(file, self.raw_start, encoding)
        self._is_plain = self.encoding == "utf-8" and compression_of(file) is None

    @contextmanager
    def open(self, advance: Advance | None = None, offset: int = 0) -> Iterator[BinaryIO]:
        with open_content(self.file, advance, offset if self._is_plain else 0) as content:
            if self.encoding != "utf-8":
                content = io.BufferedReader(BlockReader(self._recoded(content)), 1 << 16)
            if not self._is_plain:
                for _ in _blocks(content, offset):
                    pass
            yield content

    def start(self) -> bytes:
        """The first bytes, without a BOM."""
        if self.encoding == "utf-8":
            return self.raw_start.removeprefix(codecs.BOM_UTF8)
        with self.open() as content:
            return content.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8)

    def size(self) -> int:
        if self._is_plain:
            return total_bytes([self.file])
        with self.open() as content:
            return sum(map(len, iter(lambda: content.read(_BLOCK_BYTES), b"")))

    def lines_before(self, offset: int) -> int:
        with self.open() as content:
            return sum(block.count(b"\n") for block in _blocks(content, offset))

    def _recoded(self, content: BinaryIO) -> Iterator[bytes]:
        is_wide = self.encoding.startswith(("utf-16", "utf-32"))
        decoding, encoding = (
            ("surrogatepass", "surrogatepass") if is_wide else ("snakelm.mark", "surrogateescape")
        )
        decoder = codecs.getincrementaldecoder(self.encoding)(decoding)
        try:
            while block := content.read(_BLOCK_BYTES):
                if recoded := decoder.decode(block).encode("utf-8", encoding):
                    yield recoded
        except UnicodeError as error:
            raise UserError(
                f"{self.name} is not {self.encoding.upper()} ({getattr(error, 'reason', error)}). "
                "Name its encoding with data.encoding or --encoding."
            ) from None
        try:
            yield decoder.decode(b"", final=True).encode("utf-8", encoding)
        except UnicodeError:
            yield b"\xff"  # half a character


def _blocks(content: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (block := content.read(min(size, _BLOCK_BYTES))):
        size -= len(block)
        yield block


def _encoding_of(file: CorpusFile, start: bytes, named: str | None) -> tuple[str, bool]:
    """The content outranks the option, so that UTF-8 files can share a folder with others.

    Also tells whether the file would read differently, and without fault, as UTF-8.
    """
    if (announced := announced_encoding(start)) or named is None:
        return announced or "utf-8", False
    try:
        name = known_encoding(named)
    except ValueError:
        raise UserError(f"{named!r} is no encoding. Name one such as gb18030 or cp1252.") from None
    if name in ("utf-8", "utf-8-sig") or (signs := _signs_of_utf8(file)) >= _SURE_SIGN_OF_UTF8:
        return "utf-8", False
    return name, signs > 0


def _signs_of_utf8(file: CorpusFile) -> int:
    """Reads on until there are enough, or to a byte that rules UTF-8 out."""
    decoder, signs = codecs.getincrementaldecoder("utf-8")(), 0
    with open_content(file, None) as content:
        try:
            while signs < _SURE_SIGN_OF_UTF8:
                block = content.read(HEAD_BYTES)
                text = decoder.decode(block, final=not block)
                signs += len(text.encode()) - len(text)
                if not block:
                    break
        except UnicodeDecodeError:
            return 0
    return signs
