"""Quantising a model as it loads, from its weights alone. Any layout gets the same numbers."""

import math
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from snakelm.kernels import OUTPUT_BITS
from snakelm.kernels.quantized import BITS, Quantized, default_groups, quantize, row_blocks
from snakelm.models.parts import AttentionSpec, MLPSpec
from snakelm.models.sharding import Box, slices_within
from snakelm.models.weights import StoredModel, WeightSource

Quantization = Literal["int8", "int4"]

_SAMPLED_RUNS, _RUN_ROWS = 32, 32  # of an output layer, for the statistics of its columns
_MOST_STRETCH = 16  # of such a column, since the sample may have missed its outliers


def choose_quantization(source: WeightSource, wanted: Quantization | None) -> Quantization | None:
    """The fewer bits of what is stored and what is wanted. More would only take more memory."""
    kinds = [kind for kind in (_stored_quantization(source), wanted) if kind]
    return min(kinds, key=BITS.__getitem__) if kinds else None


def prepared_for(source: WeightSource, kind: Quantization | None) -> WeightSource:
    """What to read all the weights from, so that the model loses least."""
    return Equalized(source) if kind == "int4" != _stored_quantization(source) else source


def quantized_part(
    source: WeightSource, name: str, box: Box, kind: Quantization, device: torch.device
) -> Quantized:
    """The stored integers, or else those that quantising the whole weight would give that part."""
    bits = BITS[kind]
    if _stored_quantization(source) == kind and (
        stored := cast(StoredModel, source).read_quantized(name, box)
    ):
        values, scales = (each.to(device, copy=True) for each in (stored.values, stored.scales))
        return Quantized(values, scales, bits)
    rows, columns = box
    whole, size = _whole_groups(columns, source.architecture.weights[name].shape[1], bits)
    weight = source.read(name, (rows, whole)).to(device)
    importance = source.input_squares(name, whole) if isinstance(source, Equalized) else None
    covering = quantize(weight, bits, len(whole) // size, importance)
    return covering.columns(columns.start - whole.start, columns.stop - whole.start)


class Standardized(NamedTuple):
    """A table as `mean + spread * rows`. The first two have a number for each column."""

    rows: Quantized
    mean: Tensor
    spread: Tensor


def quantized_output(
    source: WeightSource, name: str, box: Box, dtype: torch.dtype, device: torch.device
) -> Standardized:
    """Some columns of an output layer are nearly constant, and meet huge activations.

    In GPT-2 they are 500 times the usual. Rounded like the others, they would cost 5% of
    perplexity even at 8 bits.
    """
    table = source.architecture.weights[name]
    count, columns = table.real_rows or table.shape[0], box[1]
    starts = range(0, count, max(_RUN_ROWS, count // _SAMPLED_RUNS))
    runs = [source.read(name, (range(n, min(n + _RUN_ROWS, count)), columns)) for n in starts]
    spread, mean = torch.std_mean(torch.cat(runs).double(), 0, correction=0)
    spread = (spread / spread.median()).nan_to_num(1).clamp(1 / _MOST_STRETCH, _MOST_STRETCH)
    mean, spread = (each.to(dtype).to(device) for each in (mean, spread))
    weight, groups = source.read(name, box), default_groups(len(columns), OUTPUT_BITS)
    parts = [
        quantize((weight[rows].to(device).float() - mean) / spread, OUTPUT_BITS, groups)
        for rows in row_blocks(weight)
    ]
    values, scales = torch.cat([p.values for p in parts]), torch.cat([p.scales for p in parts])
    return Standardized(Quantized(values, scales, OUTPUT_BITS), mean, spread)


class Equalized:
    """A model that computes the same, with estimates of how large each matmul's inputs are.

    A few units of a gated MLP are thousands of times the others, and multiply their columns'
    errors. So, as in AWQ, part of a unit's size moves from its value's row to its column.
    """

    def __init__(self, source: WeightSource) -> None:
        self.architecture, self._source = source.architecture, source
        self._norms: dict[str, str] = {}  # by the matmul that reads them
        self._gated: set[str] = set()
        self._last_units: dict[tuple[str, range], Tensor] = {}
        for stack in self.architecture.spec.stacks:
            for name, part in stack.layer.sublayers.items():
                assert isinstance(part, AttentionSpec | MLPSpec)
                for path in (f"blocks.{layer}.{name}" for layer in stack.layers):
                    if isinstance(part, MLPSpec) and part.gated:
                        self._gated.add(path)
                    for matmul, spec in part.projections.items():
                        if spec.parallel == "column" and part is not stack.layer.cross:
                            self._norms[f"{path}.{matmul}"] = f"{path}_norm"

    def read(self, name: str, box: Box) -> Tensor:
        values = self._source.read(name, box)
        mlp, _, matmul = name.rpartition(".")[0].rpartition(".")
        if mlp not in self._gated:
            return values
        if matmul == "down":
            return values * self._moved(mlp, box[1]) if box[1:] else values
        rows = box[0]  # each unit's value, and then its gate
        factors = 1 / self._moved(mlp, range(rows.start // 2, -(-rows.stop // 2)))
        factors = torch.stack([factors, torch.ones_like(factors)], 1).flatten()[rows.start % 2 :]
        return values * factors[: len(rows)].view(-1, *[1] * len(box[1:]))

    def input_squares(self, name: str, columns: range) -> Tensor | None:
        """The mean square of what each column meets, up to a factor for each group."""
        path = name.rpartition(".")[0]
        if norm := self._norms.get(path):
            held = [n for n in (f"{norm}.weight", f"{norm}.bias") if n in self.architecture.weights]
            return torch.stack([self.read(n, (columns,)).float() for n in held]).square().sum(0)
        mlp = path.rpartition(".")[0]
        return self._unit_squares(mlp, columns).sqrt() if mlp in self._gated else None

    def _moved(self, mlp: str, units: range) -> Tensor:
        return self._unit_squares(mlp, units).sqrt().sqrt()  # `pow` rounds by the place in a vector

    def _unit_squares(self, mlp: str, units: range) -> Tensor:
        """Before equalising, as multiples of the median in their group."""
        name = f"{mlp}.up.weight"
        rows, columns = self.architecture.weights[name].whole
        whole, size = _whole_groups(units, len(rows) // 2, BITS["int4"])
        if (mlp, whole) not in self._last_units:
            up = self._source.read(name, (range(2 * whole.start, 2 * whole.stop), columns))
            inputs = self.input_squares(name, columns)
            # A matmul might round differently with another number of rows.
            halves = [(up[block].float().square() * inputs).sum(1) for block in row_blocks(up)]
            squares = torch.cat(halves).double().view(-1, size, 2).prod(2)
            squares = (squares / squares.median(1, keepdim=True).values).nan_to_num(1)
            self._last_units = {(mlp, whole): squares.clamp(1e-2, 1e6).float().flatten()}
        return self._last_units[mlp, whole][slices_within((whole,), (units,))]


def _whole_groups(columns: range, width: int, bits: int) -> tuple[range, int]:
    """The columns of the groups that these lie in, and how many a group has."""
    size = width // default_groups(width, bits)
    return range(columns.start // size * size, math.ceil(columns.stop / size) * size), size


def _stored_quantization(source: WeightSource) -> Quantization | None:
    return getattr(source, "quantization", None)  # only files can have one
