"""Every format is a list of parts: arrays in files, each with its place in one of our weights.

Readers and writers share these descriptions. They import no torch.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from snakelm.core.errors import UserError
from snakelm.models import Box, Weight
from snakelm.models.sharding import share_of

if TYPE_CHECKING:
    from torch import Tensor

Quantization = Literal["int8", "int4"]

FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
ITEM_BYTES = FLOATS | {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}


class Checksum(NamedTuple):
    start: int
    bytes: int
    crc32: int


@dataclass(frozen=True)
class Array:
    """A tensor that stays in its file."""

    key: str  # what the file calls it
    dtype: str  # as torch does
    shape: tuple[int, ...]
    file: Path = Path()  # until a container has placed it
    offset: int = 0  # in bytes
    strides: tuple[int, ...] | None = None  # in elements; None for row-major
    checksum: Checksum | None = None  # of bytes that include the array's

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or tuple(math.prod(self.shape[n + 1 :]) for n in range(len(self.shape)))

    @property
    def bytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True))
        return (last + 1) * ITEM_BYTES[self.dtype] if all(self.shape) else 0

    def at(self, index: int) -> "Array":
        """As `tensor[index]`."""
        return self._from(index, self.shape[1:], self.steps[1:])

    def chunk(self, count: int) -> list["Array"]:
        """As `tensor.chunk(count)`, but always so many."""
        shares = (share_of(range(self.shape[0]), count, number) for number in range(count))
        return [self._from(rows.start, (len(rows), *self.shape[1:]), self.steps) for rows in shares]

    def _from(self, row: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Array":
        skipped = row * self.steps[0] * ITEM_BYTES[self.dtype]
        return replace(self, shape=shape, strides=strides, offset=self.offset + skipped)


class Segments(NamedTuple):
    """Rows of a fused weight that are stored [segment, group, row]: all queries, then all keys."""

    held: tuple[int, ...]
    sizes: tuple[int, ...]  # the rows of each segment, in one group

    @classmethod
    def apart(cls, weight: Weight, *held: int) -> "Segments | None":
        """The segments named, or all. None if the weight has none."""
        if not (fused := weight.fused):
            return None
        return cls(held or tuple(range(len(fused.segments))), fused.segments)

    @property
    def group_rows(self) -> int:
        return sum(self.sizes)


@dataclass(frozen=True)
class Place:
    name: str  # in the sharding table
    box: Box  # a format's own padding may take it past the weight's last row
    segments: Segments | None = None
    transposed: bool = False  # stored [in, out]

    @property
    def rows(self) -> int:
        """How many are stored."""
        if self.segments:
            held, sizes = self.segments
            return len(self.box[0]) // sum(sizes) * sum(sizes[segment] for segment in held)
        return len(self.box[0])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = (self.rows, *map(len, self.box[1:]))
        return shape[::-1] if self.transposed else shape

    def runs(self, rows: range, values: "Tensor") -> Iterator[tuple[slice, "Tensor"]]:
        """Runs of stored rows, each with its view of `values`, which holds our `rows`.

        With segments, `rows` must be whole groups, and a view's rows have two axes: [group, row].
        """
        first = rows.start - self.box[0].start
        if not self.segments:
            yield slice(first, first + len(rows)), values
            return
        held, sizes = self.segments
        views = values.unflatten(0, (-1, sum(sizes))).split(list(sizes), 1)
        groups, before, wanted = (n // sum(sizes) for n in (len(self.box[0]), first, len(rows)))
        start = 0
        for segment in held:
            size = sizes[segment]
            yield slice(start + before * size, start + (before + wanted) * size), views[segment]
            start += groups * size


@dataclass(frozen=True)
class Part:
    place: Place
    values: Array  # int4 has two columns to a byte
    scales: Array | None = None  # [rows] or [rows, groups], if `values` are quantised

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.values, self.scales) if self.scales else (self.values,)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def groups(self) -> int:
        """Scales to a row."""
        return math.prod(self.scales.shape[1:]) if self.scales else 0


def quantized_shape(place: Place, quantization: Quantization) -> tuple[int, int]:
    return place.rows, len(place.box[1]) // (2 if quantization == "int4" else 1)


def claim(
    arrays: dict[str, Array], key: str, shape: tuple[int, ...], origin: Path, integers: bool = False
) -> Array:
    """Take `key` out of `arrays`, if it is what the model needs."""
    remedy = "Check that the files are whole, and belong to one model."
    if key not in arrays:
        raise UserError(f"{origin} lacks {key}. {remedy}")
    array = arrays.pop(key)
    if array.shape != shape:
        raise UserError(f"{origin}: {key} is {list(array.shape)}, not {list(shape)}. {remedy}")
    if array.dtype not in (("int8",) if integers else FLOATS):
        wanted = "int8" if integers else "floating point"
        raise UserError(f"{origin}: {key} is {array.dtype}, not {wanted}. {remedy}")
    return array


def refuse_leftovers(arrays: Mapping[str, Array], origin: Path) -> None:
    """A weight that we left out would change what the model computes, without a word."""
    if arrays:
        raise UserError(
            f"{origin}: the model has no place for {min(arrays)}. Check that the files belong to "
            "one model, of a kind that snakelm implements."
        )
