"""A file's content as UTF-8, whatever compresses and encodes it."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from snakelm.data.compression import Advance, BlockReader, compression_of, head, open_content
from snakelm.data.markers import CorpusFile, total_bytes
from snakelm.errors import UserError

HEAD_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_BOMS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SURE_SIGN_OF_UTF8 = 32  # continuation bytes, with none out of place


def _mark(error: Any) -> tuple[str, int]:
    """What cannot be decoded becomes the byte 0xff, which spoils its own record and no other."""
    return "\udcff", error.start + 1


codecs.register_error("snakelm.mark", _mark)


class Text:
    """Offsets count bytes of the UTF-8 form, which may begin with a BOM."""

    def __init__(self, file: CorpusFile, encoding: str | None) -> None:
        self.file, self.name = file, file.name
        self.raw_start = head(file, HEAD_BYTES)
        self.encoding = _encoding_of(self.raw_start, encoding)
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


def _encoding_of(start: bytes, named: str | None) -> str:
    """The content outranks the option, so that UTF-8 files can share a folder with others."""
    if announced := next((name for bom, name in _BOMS.items() if start.startswith(bom)), None):
        return announced
    if named is None:
        return "utf-8"
    try:
        "".encode(named)  # unlike `lookup`, refuses codecs such as hex
    except (LookupError, ValueError):
        raise UserError(f"{named!r} is no encoding. Name one such as gb18030 or cp1252.") from None
    name = codecs.lookup(named).name
    return "utf-8" if name == "utf-8-sig" or _is_surely_utf8(start) else name


def _is_surely_utf8(start: bytes) -> bool:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return len(start) - len(text) >= _SURE_SIGN_OF_UTF8
