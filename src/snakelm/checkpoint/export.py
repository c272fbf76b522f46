"""A model as it is to be stored: in which dtype, whether quantised, and as which bytes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.checkpoint.parts import (
    Array,
    Part,
    Place,
    Quantization,
    quantized_shape,
)
from snakelm.checkpoint.reading import Checkpoint
from snakelm.core.errors import UserError
from snakelm.kernels.quantized import (
    BITS,
    Quantized,
    default_groups,
    pack_int4,
    quantize,
    quantize_like_sat,
)
from snakelm.models import Box
from snakelm.models.equalized import importance_of
from snakelm.models.sharding import overlap
from snakelm.models.weights import WeightSource

_BLOCK_ELEMENTS = 1 << 22


class Export:
    """Integers and scales that `source` holds are kept wherever the destination allows.

    Where it does not, quantising them a second time takes `may_requantize`.
    """

    def __init__(
        self,
        source: WeightSource,
        dtype: torch.dtype | None = None,
        quantization: Quantization | None = None,
        may_requantize: bool = False,
    ) -> None:
        self.source, self.architecture = source, source.architecture
        self.dtype, self.quantization, self._may_requantize = dtype, quantization, may_requantize
        self._kept: set[Place] = set()

    def quantizes(self, name: str) -> bool:
        return bool(self.quantization) and self.architecture.weights[name].quantizable

    def dtype_of(self, name: str) -> str:
        corner = tuple(range(1) for _ in self.architecture.weights[name].shape)
        return _name_of(self.dtype or self.source.read(name, corner).dtype)

    def plain_part(self, place: Place, key: str) -> Part:
        return Part(place, Array(key, self.dtype_of(place.name), place.stored_shape))

    def quantized_part(self, place: Place, key: str, scales_key: str, grouped: bool = True) -> Part:
        """Unless `grouped`, with one scale to a row, as SAT rounds."""
        assert self.quantization
        bits, columns = BITS[self.quantization], place.box[1]
        if bits == 4 and len(columns) % 2:
            raise UserError(
                f"int4 packs columns in pairs, and a shard of {place.name} has {len(columns)}. "
                "Use another --tp, or int8."
            )
        first_row = (place.box[0][:1], columns)
        scales = self._stored_scales(place.name, first_row if grouped else place.box)
        if scales is not None and (grouped or bool((scales == scales[:, :1]).all())):
            self._kept.add(place)
        elif scales is not None and not self._may_requantize:
            raise UserError(
                f"the source has {scales.shape[1]} scales for each row of a shard of {place.name}, "
                "and this format holds one. Use --to native or the --tp that it was quantised at, "
                f"or add --quantize {self.quantization} to quantise a second time, at some loss."
            )
        else:
            groups = default_groups(len(columns), bits) if grouped else None
            scales = self._quantized(place.name, first_row, groups).scales
        shape = (place.rows, scales.shape[1]) if grouped else (place.rows,)
        return Part(
            place,
            Array(key, "int8", quantized_shape(place, self.quantization)),
            Array(scales_key, _name_of(scales.dtype), shape),
        )

    def content(self, part: Part, rows: range) -> Tensor | Quantized:
        """What some of the part's rows should hold, in our order."""
        name, box = part.place.name, (rows, *part.place.box[1:])
        if not (part.scales and self.quantization):
            return self._read(name, box)
        if part.place not in self._kept:
            return self._quantized(name, box, part.groups if part.scales.shape[1:] else None)
        assert isinstance(self.source, Checkpoint)
        stored = self.source.read_quantized(name, box)
        assert stored
        return Quantized(stored.values, stored.scales[:, : part.groups], stored.bits)

    def encode(self, part: Part) -> Iterator[Iterator[memoryview]]:
        """For each of the part's arrays, its bytes in blocks."""
        content = self.content(part, part.place.box[0])
        if isinstance(content, Tensor):
            yield map(_bytes_of, _in_stored_order(part.place, content))
            return
        blocks = _in_stored_order(part.place, content.values)
        yield map(_bytes_of, map(pack_int4, blocks) if content.bits == 4 else blocks)
        yield map(_bytes_of, _in_stored_order(part.place, content.scales))

    def blocks(self, part: Part) -> Iterator[Tensor]:
        """Of a part without scales, in its stored order. A segment's are [group, row, ...]."""
        return _in_stored_order(part.place, self._read(part.place.name, part.place.box))

    def _quantized(self, name: str, box: Box, groups: int | None) -> Quantized:
        assert self.quantization
        weight, bits = self._read(name, box), BITS[self.quantization]
        if groups is None:
            return quantize_like_sat(weight, bits)
        return quantize(weight, bits, groups, importance_of(self.source, name, box[1], bits))

    def _stored_scales(self, name: str, box: Box) -> Tensor | None:
        if isinstance(self.source, Checkpoint) and self.source.quantization == self.quantization:
            return self.source.read_scales(name, box)
        return None

    def _read(self, name: str, box: Box) -> Tensor:
        """Rows past the weight's last are zero."""
        rows, *columns = overlap(box, self.architecture.weights[name].whole)
        values = self.source.read(name, (rows or range(0), *columns))
        if self.dtype not in (None, values.dtype):
            values = values.to(self.dtype)
            if values.numel() and any(extreme.isinf() for extreme in values.aminmax()):
                raise UserError(
                    f"{name} has values too large for {_name_of(values.dtype)}. Use --dtype fp32, "
                    "or in a run file export_dtype: fp32."
                )
        if padding := len(box[0]) - len(rows):
            return F.pad(values, [0, 0] * len(columns) + [0, padding])
        return values


def _in_stored_order(place: Place, values: Tensor) -> Iterator[Tensor]:
    """In small blocks, so that reordering never makes a second copy of the whole."""
    if not place.transposed:
        for _, view in place.runs(place.box[0], values):
            yield from view.split(max(1, _BLOCK_ELEMENTS // view[0].numel()))
        return
    for columns in values.split(max(1, _BLOCK_ELEMENTS // len(values)), dim=1):
        yield torch.cat([view.flatten(0, -2) for _, view in place.runs(place.box[0], columns)]).T


def _bytes_of(block: Tensor) -> memoryview:
    dense = torch.empty(block.shape, dtype=block.dtype).copy_(block)
    return dense.flatten().view(torch.uint8).numpy().data


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
