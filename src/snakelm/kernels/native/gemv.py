"""gemv.c and pruning.c: any number of rows by a weight that was packed once, with sums in fp32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from snakelm.kernels.native import library
from snakelm.kernels.quantized import Quantized, row_blocks

_PANEL, _STREAMS, _LINE, _UNIT = 16, 8, 64, 8  # as in gemv.h
# Bytes between streams that are long. A power of two apart, they would share the caches' sets.
_GAP, _LONG_STREAM = 17 * _LINE, 1 << 14
_ROUNDING = 0.505  # half a step, and fp32's own rounding


@dataclass(frozen=True)
class Panels:
    """An [out, in] weight, as gemv.h describes it."""

    values: Tensor
    scales: Tensor | None  # [panels, groups, outputs of a panel], if the values are integers
    bits: int
    outputs: int
    inputs: int

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


def pack(weight: Tensor | Quantized) -> Panels:
    if isinstance(weight, Tensor):
        return Panels(_in_panels(weight), None, 8 * weight.itemsize, *weight.shape)
    grouped = weight.values.unflatten(1, (-1, weight.group_size))
    columns = _padded(grouped, 2, _UNIT).flatten(1).contiguous()
    # An output's integers lie together in words, from which a lane gets two columns at a time.
    if weight.bits == 8:
        words = columns.view(torch.int16)
    else:
        nibbles = columns.unflatten(1, (-1, 2, 2, 2))  # byte, nibble, and which of the pair
        both = (nibbles[..., 1, :] << 4).bitwise_or_(nibbles[..., 0, :] & 15)
        words = torch.stack([both[..., byte, n] for n in (0, 1) for byte in (0, 1)], -1)
        words = words.flatten(1).view(torch.int32)
    scales = _padded(weight.scales, 0, _PANEL).unflatten(0, (-1, _PANEL)).mT
    scales = scales.new_empty(scales.shape).copy_(scales)
    return Panels(_in_panels(words).view(torch.int8), scales, weight.bits, *weight.values.shape)


def multiply(
    x: Tensor, weight: Panels, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Beside a weight of integers, each group of x's columns is rounded to 16 bits."""
    if x.size(-1) != weight.inputs or not (x.is_cpu and x.dtype in library.FLOATS):
        raise ValueError(f"{x.dtype} {list(x.shape)} does not fit {weight.inputs} columns")
    out = x.new_empty((*x.shape[:-1], weight.outputs), dtype=dtype)
    bias = None if bias is None else bias.expand(weight.outputs).contiguous()
    library.call("multiply", _rows(x), weight.values, weight.scales, weight.bits, bias, _rows(out))
    return out


def look_up(ids: Tensor, table: Panels, dtype: torch.dtype) -> Tensor:
    """As `F.embedding`, in a table of floats or of 8 bits."""
    out = ids.new_empty((*ids.shape, table.inputs), dtype=dtype)
    flat = ids.long().reshape(-1)
    library.call("look_up", flat, table.values, table.scales, table.outputs, _rows(out))
    return out


def can_prune(table: Tensor) -> bool:
    """Whether an output layer's weight is the values of `Panels`, and not quantised already."""
    return table.dim() == 3 and library.supports(table)


class PrunedLogits:
    """An output layer with candidate pruning: each row's largest logit, and -inf for most others.

    It reads an int8 copy of the table, whose error has a bound. Whatever could be the largest
    within that bound is then computed from the table itself. So the largest is always exact.
    There are logits for whole panels.
    """

    def __init__(self, table: Tensor, excluded: list[int]) -> None:
        """`excluded` rows will not be chosen, so they must not outdo any other."""
        _, panels, length = table.shape
        self._table = table
        self._values = _streams(table, torch.int8, panels, -(-length // _LINE)).flatten(2).zero_()
        self._scales = table.new_empty((panels, 1, _PANEL), dtype=torch.float32)
        library.call("round_rows", table, self._values, self._scales)
        self._slack = _ROUNDING * self._scales.flatten()
        self._slack[self._slack == 0] = torch.inf  # rows of zeros may only fill a panel up
        self._slack[excluded] = torch.inf

    @property
    def saved_bytes(self) -> int:
        """Of those that the matmul reads."""
        return self._table.nbytes - self._values.nbytes - self._scales.nbytes - self._slack.nbytes

    def __call__(self, x: Tensor, *_: object) -> Tensor:
        copy = Panels(self._values, self._scales, 8, len(self._slack), x.size(-1))
        rough = multiply(x, copy, None, torch.float32)
        out, epsilon = torch.empty_like(rough, dtype=x.dtype), torch.finfo(x.dtype).eps
        library.call(
            "refine", _rows(x), self._table, self._slack, _rows(rough), _rows(out), epsilon
        )
        return out


def _in_panels(words: Tensor) -> Tensor:
    """[outputs, words] as [streams, panels, words]."""
    in_line = _LINE // _PANEL // words.itemsize  # of each output
    panels, lines = -(-len(words) // _PANEL), -(-words.size(1) // (_STREAMS * in_line))
    streams = _streams(words, words.dtype, panels, lines)
    by_panel = streams.unflatten(3, (in_line, _PANEL)).permute(1, 4, 2, 0, 3)
    for rows in row_blocks(words, _PANEL):  # each stays in the cache while it is dealt out
        block = _padded(_padded(words[rows], 0, _PANEL), 1, _STREAMS * in_line)
        target = by_panel[rows.start // _PANEL : rows.stop // _PANEL]
        target.copy_(block.detach().reshape(target.shape))
    return streams.flatten(2)


def _streams(like: Tensor, dtype: torch.dtype, panels: int, lines: int) -> Tensor:
    """Room for [streams, panels, lines, numbers in a line]."""
    size = panels * lines * _LINE
    gap = _GAP if size >= _LONG_STREAM else 0
    room = like.new_empty((_STREAMS, (size + gap) // dtype.itemsize), dtype=dtype)
    return room[:, : size // dtype.itemsize].unflatten(1, (panels, lines, -1))


def _padded(tensor: Tensor, axis: int, multiple: int) -> Tensor:
    spare = -tensor.size(axis) % multiple
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1 - axis) + [0, spare]) if spare else tensor


def _rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.size(-1))
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)
