"""Several files, read as if they were one."""

import io
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any


class JoinedFiles(io.RawIOBase):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._position = paths, 0
        self._starts = [0, *accumulate(path.stat().st_size for path in paths)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        number = bisect_right(self._starts, self._position) - 1
        if number == len(self._paths):
            return 0
        with self._paths[number].open("rb", buffering=0) as file:
            file.seek(self._position - self._starts[number])
            count = file.readinto(buffer)
        self._position += count
        return count
