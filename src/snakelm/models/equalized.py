"""Preparing a model for quantising, from its weights alone."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from snakelm.kernels.quantized import BITS, default_groups, row_blocks
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.parts import AttentionSpec, MLPSpec
from snakelm.models.sharding import Box, slices_within
from snakelm.models.spec import LayerSpec
from snakelm.models.weights import WeightSource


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
            for name, inner, part in _readers_of_norms(stack.layer):
                for sublayer in (f"blocks.{layer}.{name}" for layer in stack.layers):
                    if isinstance(part, MLPSpec) and part.gated:
                        self._gated.add(sublayer + inner)
                    for matmul, spec in part.projections.items():
                        if spec.parallel == "column" and part is not stack.layer.cross:
                            self._norms[f"{sublayer}{inner}.{matmul}"] = f"{sublayer}_norm"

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
        factors = factors[: len(rows)]
        return values * factors[:, None] if box[1:] else (values * factors).to(values.dtype)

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
        whole, size = whole_groups(units, len(rows) // 2, BITS["int4"])
        if (mlp, whole) not in self._last_units:
            up = self._source.read(name, (range(2 * whole.start, 2 * whole.stop), columns))
            inputs = self.input_squares(name, columns)
            assert inputs is not None  # an MLP follows a norm
            # A matmul might round differently with another number of rows.
            halves = [(up[block].float().square() * inputs).sum(1) for block in row_blocks(up)]
            squares = torch.cat(halves).double().view(-1, size, 2).prod(2)
            squares = (squares / squares.median(1, keepdim=True).values).nan_to_num(1)
            self._last_units = {(mlp, whole): squares.clamp(1e-2, 1e6).float().flatten()}
        return self._last_units[mlp, whole][slices_within((whole,), (units,))]


def _readers_of_norms(layer: LayerSpec) -> Iterator[tuple[str, str, AttentionSpec | MLPSpec]]:
    """Each with its sublayer's name, and its own path within that. A router is never quantised."""
    for name, part in layer.sublayers.items():
        if isinstance(part, ExpertsSpec):
            yield from ((name, f".experts.{number}", part.expert) for number in range(part.count))
            yield from [(name, ".shared", part.shared)] if part.shared else []
        else:
            assert isinstance(part, AttentionSpec | MLPSpec)
            yield name, "", part


def whole_groups(columns: range, width: int, bits: int) -> tuple[range, int]:
    """The columns of the groups that these lie in, and how many a group has."""
    size = width // default_groups(width, bits)
    return range(columns.start // size * size, math.ceil(columns.stop / size) * size), size


def importance_of(source: WeightSource, name: str, columns: range, bits: int) -> Tensor | None:
    """For `quantize`, which needs none at 8 bits."""
    if bits == 4 and isinstance(source, Equalized):
        return source.input_squares(name, columns)
    return None
