"""Filling a format's files a part at a time, and holding the result against the source.

They grow in a hidden folder, from which a conversion goes on after a kill.
"""

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

import torch
from torch import Tensor

from snakelm.checkpoint.containers.plain import Container, crc32_of
from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.export import Export
from snakelm.checkpoint.parts import Array, Part
from snakelm.core.bars import byte_progress
from snakelm.core.errors import UserError
from snakelm.core.files import flush_to_disk, lock_file
from snakelm.kernels.quantized import Quantized
from snakelm.models.weights import StoredModel

_CHECKED_ELEMENTS = 1 << 25  # at a time


class Journal:
    """The CRC-32 of each array written. It is only a claim, so nothing need be synced for it."""

    def __init__(self, file: TextIO | None = None, crcs: dict[str, int] | None = None) -> None:
        self._file, self.crcs = file, crcs or {}

    def record(self, key: str, crc: int) -> None:
        self.crcs[key] = crc
        if self._file:
            print(key, crc, file=self._file, flush=True)


@contextmanager
def staged(
    destination: Path, fingerprint: str, size: int, replace: bool, only_file: Path | None = None
) -> Iterator[tuple[Path, Journal]]:
    """Yield a folder that becomes `destination` if the block succeeds, or replaces it.

    It holds what an earlier attempt with this fingerprint left. A UserError discards it, since
    the next attempt would end the same way. `only_file`, in the folder, goes in the folder's stead.
    """
    root = destination.with_name(f".{destination.name}.converting")
    folder = root / "model"
    _check_room(destination, size - sum(path.stat().st_blocks * 512 for path in root.rglob("*")))
    root.mkdir(parents=True, exist_ok=True)
    with (root / "journal").open("a+", encoding="utf-8", errors="replace") as file:
        if lock_file(file) is False:
            raise UserError(f"another process is converting to {destination}. Wait for it.")
        file.seek(0)
        first, *lines = file.read().split("\n")
        if first != fingerprint or not folder.is_dir():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            file.truncate(0)
            file.write(fingerprint)
            lines = []
        print(file=file, flush=True)  # a kill may have cut the last line short
        entries = (line.rpartition(" ") for line in lines)
        try:
            yield folder, Journal(file, {k: int(crc) for k, _, crc in entries if crc.isdecimal()})
        except UserError:
            file.close()  # NFS keeps a file that is open
            shutil.rmtree(root, ignore_errors=True)
            raise
        for entry in (*folder.rglob("*"), folder):
            flush_to_disk(entry)
        if replace and destination.exists():
            shutil.rmtree(root / "replaced", ignore_errors=True)
            destination.rename(root / "replaced")
        # Both fail if anything has been put there meanwhile.
        if only_file:
            _link(folder / only_file, destination)
        else:
            folder.rename(destination)
    shutil.rmtree(root, ignore_errors=True)


def _link(file: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(file)
    except OSError:
        if destination.exists():
            raise
        file.rename(destination)  # on a file system without hard links


def _check_room(destination: Path, size: int) -> None:
    disk = next(folder for folder in destination.parents if folder.exists())
    if size > (free := shutil.disk_usage(disk).free):
        raise UserError(
            f"{destination} needs {size / 1e9:,.1f} GB, and {disk} has {free / 1e9:,.1f} GB free. "
            "Make room, or choose another place."
        )


def bytes_in(files: Iterable[Container]) -> int:
    return sum(part.bytes for file in files for part in file.parts)


def write_files(export: Export, files: Sequence[Container], folder: Path, journal: Journal) -> int:
    """Return how many bytes were already there, from an earlier attempt."""
    kept = 0
    with byte_progress("converting", bytes_in(files)) as advance:
        for container in files:
            path = folder / container.path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                for part in container.parts:
                    if _is_written(part, folder, journal):
                        kept += part.bytes
                    else:
                        _write_part(export, part, file, journal)
                    advance(part.bytes)
                arrays = (array for part in container.parts for array in part.arrays)
                container.write_frame(file, {a.key: journal.crcs[_entry(a)] for a in arrays})
    return kept


def check_result(
    export: Export, files: Sequence[Container], folder: Path, journal: Journal, is_read: bool = True
) -> None:
    """Open the new files as any reader does, if there is one. Each bit must be what was meant."""
    result, seen = find_model(folder).open() if is_read else None, set()
    with byte_progress("checking", bytes_in(files)) as advance:
        for part in (part for file in files for part in file.parts):
            # Readers take the first of several copies, so the others are held against the journal.
            where = (part.place.name, part.place.box)
            if not (
                _is_written(part, folder, journal)
                if where in seen or result is None
                else _reads_back(export, part, result)
            ):
                raise UserError(
                    f"{part.place.name} reads back from {part.values.file} other than it was "
                    "written. Check the disk, and that nothing changes the source, and try again."
                )
            seen.add(where)
            advance(part.bytes)


def _reads_back(export: Export, part: Part, result: StoredModel) -> bool:
    name, (rows, *columns) = part.place.name, part.place.box
    rows = range(rows.start, min(rows.stop, result.architecture.weights[name].shape[0]))
    step = max(1, _CHECKED_ELEMENTS // max(map(len, columns), default=1))
    for start in range(0, len(rows), step):
        box = (rows[start : start + step], *columns)
        found = result.read_quantized(name, box) or result.read(name, box)
        if not _same(found, export.content(part, box[0])):
            return False
    return True


def _write_part(export: Export, part: Part, file: BinaryIO, journal: Journal) -> None:
    for array, blocks in zip(part.arrays, export.encode(part), strict=True):
        file.seek(array.offset)
        crc = 0
        for block in blocks:
            file.write(block)
            crc = zlib.crc32(block, crc)
        file.flush()
        journal.record(_entry(array), crc)


def _is_written(part: Part, folder: Path, journal: Journal) -> bool:
    return all(
        _entry(array) in journal.crcs
        and journal.crcs[_entry(array)] == crc32_of(folder / array.file, array.offset, array.bytes)
        for array in part.arrays
    )


def _entry(array: Array) -> str:
    return f"{array.file}:{array.offset}"


def _same(a: Tensor | Quantized, b: Tensor | Quantized) -> bool:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return a.bits == b.bits and _same(a.values, b.values) and _same(a.scales, b.scales)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype):
        return False
    bits = getattr(torch, f"int{8 * a.element_size()}")  # so that a NaN equals itself
    return torch.equal(a.view(bits), b.view(bits))
