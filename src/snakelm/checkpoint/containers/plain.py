"""Files to be written, with every array's offset settled before the first byte."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from snakelm.checkpoint.parts import Array, Part

_BLOCK_BYTES = 1 << 22


class Container:
    """Arrays one after another, with no header. Subclasses put a frame around them."""

    def __init__(self, path: Path, parts: Sequence[Part]) -> None:
        arrays = [array for part in parts for array in part.arrays]
        offsets = self.lay_out(arrays)
        placed = {array: replace(array, file=path, offset=offsets[array.key]) for array in arrays}
        self.path = path  # below the destination
        self.parts = [Part(p.place, placed[p.values], p.scales and placed[p.scales]) for p in parts]

    def lay_out(self, arrays: list[Array]) -> dict[str, int]:
        """The offset of each key."""
        offsets, end = {}, 0
        for array in arrays:
            offsets[array.key], end = end, end + array.bytes
        return offsets

    def write_frame(self, file: BinaryIO, crcs: Mapping[str, int]) -> None:
        """Write all but the arrays, given the CRC-32 of each."""


def crc32_of(path: Path, start: int, size: int) -> int:
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(size, _BLOCK_BYTES)):
            crc, size = zlib.crc32(block, crc), size - len(block)
    return crc
