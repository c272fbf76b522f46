"""Megatron's indexed data set: token ids in PREFIX.bin, and where each sequence lies in PREFIX.idx.

The index is a header, then each sequence's length in tokens (int32), each sequence's start in
bytes (int64), and the first sequence of each document followed by their total (int64).
"""

import copy
import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snakelm.core.errors import UserError
from snakelm.core.files import atomic_file
from snakelm.data.tokens.checksums import BlockSums, checksums_path, open_checked, write_checksums

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16, _INT32 = 8, 4
_UINT16_VOCAB_LIMIT = 65500  # Megatron's, although 65536 would fit
_CHUNK = 1 << 20  # sequences handled at once
_FINGERPRINT_WINDOWS, _FINGERPRINT_WINDOW = 256, 1 << 15
_CHECKED_WINDOWS, _CHECKED_WINDOW = 256, 1 << 18
_COPIED_BYTES = 1 << 20
_REMEDY = "Copy the .bin and .idx files again, or delete them and preprocess again."


def token_paths(prefix: Path) -> tuple[Path, Path]:
    """The .bin and the .idx file. A prefix may hold dots, so `with_suffix` would be wrong."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def has_token_files(*prefixes: Path) -> bool:
    return all(path.is_file() for prefix in prefixes for path in token_paths(prefix))


class TokenFile:
    """A pair of token files, checked and memory-mapped. Item i is the i-th sequence.

    Where they have checksums, an item is held against those. `tokens` and `span` are not.
    """

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        data, index = token_paths(prefix)
        for path in (data, index):
            if not path.is_file():
                raise UserError(
                    f"there is no file {path}. Give the name that the .bin and .idx files share, "
                    "without the extension."
                )
        dtype, sequences = _read_header(index)
        self.lengths = _map(index, np.dtype("<i4"), sequences, _HEADER.size)
        self._byte_starts = _map(index, np.dtype("<i8"), sequences, _HEADER.size + 4 * sequences)
        expected, found = self._checked_size(index, dtype), data.stat().st_size
        if found != expected:
            problem = "is cut off" if found < expected else "does not belong to its index"
            raise UserError(
                f"{data} {problem}: it has {found:,} bytes, and {index.name} describes "
                f"{expected:,}. {_REMEDY}"
            )
        self.tokens = _map(data, dtype, expected // dtype.itemsize)
        self._checked = open_checked(prefix, data, index)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self.piece(sequence, slice(None))

    def piece(self, sequence: int, part: slice) -> np.ndarray:
        """Of a sequence, which may be too long to check whole."""
        start = int(self._byte_starts[sequence]) // self.tokens.itemsize
        return self._verified(self.tokens[start : start + int(self.lengths[sequence])][part])

    def span(self, sequences: range) -> np.ndarray:
        """The tokens of consecutive sequences, as one view."""
        return self.tokens[self._start(sequences.start) : self._start(sequences.stop)]

    def cut_at(self, positions: Sequence[int]) -> tuple["TokenFile", list[int]]:
        """The same tokens with a sequence starting at each position, and which ones those are."""
        cut, size = copy.copy(self), self.tokens.itemsize
        bounds = np.union1d(self._byte_starts // size, [*positions, len(self.tokens)])
        cut.lengths, cut._byte_starts = np.diff(bounds).astype("<i4"), bounds[:-1] * size
        return cut, bounds.searchsorted(positions).tolist()

    def fingerprint(self) -> str:
        """A hash of the content: all of it up to 8 million tokens, evenly spread parts beyond."""
        digest = hashlib.sha256(f"{len(self)} {len(self.tokens)}".encode())
        spread = _FINGERPRINT_WINDOWS, _FINGERPRINT_WINDOW
        tokens = map(self._verified, spread_windows(self.tokens, *spread))
        for window in (*spread_windows(self.lengths, *spread), *tokens):
            digest.update(window.astype("<i4").tobytes())
        return digest.hexdigest()[:32]

    def check_damage(self, whole: bool = False) -> None:
        """Against any checksums: all up to 128 MiB a file, and evenly spread parts beyond."""
        for file in self._checked or ():
            spread = spread_windows(file.content, _CHECKED_WINDOWS, 2 * _CHECKED_WINDOW)
            for window in [file.content] if whole else spread:
                file.check(window, file.content)

    def check_vocabulary(self, vocab_size: int) -> None:
        """It reads every token up to 67 million, and evenly spread parts beyond."""
        for window in spread_windows(self.tokens, _CHECKED_WINDOWS, _CHECKED_WINDOW):
            self.check_ids(self._verified(window), vocab_size)

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        """Refuse these files if `ids`, which came from them, do not fit the vocabulary."""
        for extreme in (int(ids.max()), int(ids.min())):
            if not 0 <= extreme < vocab_size:
                raise UserError(
                    f"{self.prefix}.bin holds the id {extreme}, outside a vocabulary of "
                    f"{vocab_size}. Set tokenizer to the one that made this file."
                )

    def _verified(self, view: np.ndarray) -> np.ndarray:
        if self._checked:
            self._checked[0].check(view, self.tokens)
        return view

    def _start(self, sequence: int) -> int:
        if sequence == len(self):
            return len(self.tokens)
        return int(self._byte_starts[sequence]) // self.tokens.itemsize

    def _checked_size(self, index: Path, dtype: np.dtype) -> int:
        """The bytes that the index describes, if each sequence starts where the last one ends."""
        size = 0
        for first in range(0, len(self), _CHUNK):
            lengths = self.lengths[first : first + _CHUNK]
            starts, size = _byte_starts(lengths, dtype, size)
            wrong = (starts != self._byte_starts[first : first + _CHUNK]) | (lengths < 0)
            if wrong.any():
                sequence = first + int(wrong.argmax())
                raise UserError(f"{index} is damaged at sequence {sequence:,}. {_REMEDY}")
        return size


def joint_fingerprint(files: Sequence[TokenFile]) -> str:
    """Of a blend's token files, in their order. That of one pair alone is its own."""
    each = [tokens.fingerprint() for tokens in files]
    return each[0] if len(each) == 1 else hashlib.sha256(" ".join(each).encode()).hexdigest()[:32]


def spread_windows(values: np.ndarray, count: int, width: int) -> Iterator[np.ndarray]:
    """`count` evenly spread windows from the first value to the last, or all values if fewer."""
    if len(values) <= count * width:
        starts = list(range(0, len(values), width))
    else:
        starts = [i * (len(values) - width) // max(1, count - 1) for i in range(count)]
    return (values[start : start + width] for start in starts)


class TokenWriter:
    """Appends documents, each one sequence, in constant memory. Made by `write_tokens`."""

    def __init__(
        self, data: BinaryIO, index: BinaryIO, vocab_size: int, sums: BlockSums | None = None
    ) -> None:
        self.documents = 0
        self.tokens = 0
        self._data, self._index, self._sums = data, index, sums
        self._code = _UINT16 if vocab_size < _UINT16_VOCAB_LIMIT else _INT32
        self.dtype = np.dtype(_DTYPES[self._code])
        index.seek(_HEADER.size)

    def add(self, ids: np.ndarray, lengths: np.ndarray | None = None) -> None:
        """Append documents of these lengths, whose tokens follow one another, or else one."""
        lengths = np.array([len(ids)]) if lengths is None else lengths
        self._write(np.ascontiguousarray(ids, self.dtype).data)
        self._index.write(np.ascontiguousarray(lengths, "<i4").data)
        self.documents += len(lengths)
        self.tokens += len(ids)

    def add_files(self, prefix: Path) -> None:
        """Append the documents of token files that were written for the same vocabulary."""
        other = TokenFile(prefix)
        if other.tokens.dtype != self.dtype:
            raise UserError(f"{prefix}.idx was made for another vocabulary. {_REMEDY}")
        with token_paths(prefix)[0].open("rb") as data:  # what is mapped would stay in memory
            while piece := data.read(_COPIED_BYTES):
                self._write(piece)
        self._index.write(other.lengths.data)
        self.documents += len(other)
        self.tokens += len(other.tokens)

    def _write(self, piece: bytes | memoryview) -> None:
        self._data.write(piece)
        if self._sums:
            self._sums.update(piece)

    def _finish_index(self) -> None:
        index, count, size = self._index, self.documents, 0
        for first in range(0, count, _CHUNK):
            index.seek(_HEADER.size + 4 * first)
            lengths = np.frombuffer(index.read(4 * min(_CHUNK, count - first)), "<i4")
            starts, size = _byte_starts(lengths, self.dtype, size)
            index.seek(_HEADER.size + 4 * count + 8 * first)
            index.write(starts.astype("<i8").data)
        for first in range(0, count + 1, _CHUNK):
            index.write(np.arange(first, min(first + _CHUNK, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, _VERSION, self._code, count, count + 1))


@contextmanager
def write_tokens(prefix: Path, vocab_size: int, checksums: bool = False) -> Iterator[TokenWriter]:
    """Yield a writer whose files appear if the block succeeds, the index last."""
    data_path, index_path = token_paths(prefix)
    sums = BlockSums() if checksums else None
    with (
        atomic_file(index_path) as index_scratch,
        atomic_file(data_path) as data_scratch,
        index_scratch.open("w+b") as index,
        data_scratch.open("wb") as data,
    ):
        writer = TokenWriter(data, index, vocab_size, sums)
        yield writer
        writer._finish_index()
        # A kill between the two renames must not pair new tokens with an old index.
        index_path.unlink(missing_ok=True)
        checksums_path(prefix).unlink(missing_ok=True)
        if sums:
            write_checksums(prefix, sums, _sums_of(index))


def _sums_of(file: BinaryIO) -> BlockSums:
    sums = BlockSums()
    file.seek(0)
    while piece := file.read(_COPIED_BYTES):
        sums.update(piece)
    return sums


def _read_header(index: Path) -> tuple[np.dtype, int]:
    with index.open("rb") as stream:
        header = stream.read(_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise UserError(
            f"{index} was written with --dataset-impl lazy or cached. "
            "Preprocess the corpus again, with --dataset-impl mmap."
        )
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise UserError(f"{index} is not a Megatron index. Make one with `snakelm preprocess`.")
    if len(header) < _HEADER.size:
        raise UserError(f"{index} is cut off within its header. {_REMEDY}")
    _, version, code, sequences, document_bounds = _HEADER.unpack(header)
    if version != _VERSION:
        raise UserError(f"{index} has version {version}, and only 1 is known. {_REMEDY}")
    if code not in _DTYPES:
        raise UserError(f"{index} has element type {code}, which is not for token ids. {_REMEDY}")
    expected, found = _HEADER.size + 12 * sequences + 8 * document_bounds, index.stat().st_size
    if found not in (expected, expected + sequences):  # multimodal data adds a byte a sequence
        raise UserError(
            f"{index} is cut off or damaged: it has {found:,} bytes, and its header describes "
            f"{expected:,}. {_REMEDY}"
        )
    return np.dtype(_DTYPES[code]), sequences


def _byte_starts(lengths: np.ndarray, dtype: np.dtype, first: int) -> tuple[np.ndarray, int]:
    """Where sequences start that are laid end to end from byte `first`, and where they end."""
    sizes = lengths.astype(np.int64) * dtype.itemsize
    ends = first + np.cumsum(sizes)
    return ends - sizes, int(ends[-1])


def _map(path: Path, dtype: np.dtype, count: int, offset: int = 0) -> np.ndarray:
    if count == 0:  # nothing cannot be mapped
        return np.empty(0, dtype)
    # A plain view slices several times faster than the memmap subclass.
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
