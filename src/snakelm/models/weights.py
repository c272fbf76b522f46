"""Sources of weights: anything that can give any part of any weight of a model."""

import itertools
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from snakelm.models.architecture import Architecture
from snakelm.models.sharding import Box, overlap, slices_within

if TYPE_CHECKING:
    from snakelm.kernels.quantized import Quantized

TILE = 256


class WeightSource(Protocol):
    @property
    def architecture(self) -> Architecture: ...

    def read(self, name: str, box: Box) -> Tensor:
        """That part of the weight as the sharding table describes it, on the CPU."""


class StoredModel(WeightSource, Protocol):
    """Files of weights. `read` expands those that are stored quantised."""

    architecture: Architecture  # another with the same weights may take its place

    @property
    def quantization(self) -> Literal["int8", "int4"] | None: ...

    @property
    def files(self) -> set[Path]:
        """Those that its weights are read from."""

    def check_weights(self, rank: int = 0, ranks: int = 1, first_copy: bool = False) -> None:
        """Raise UserError if the files are unsound. Between them, the ranks may read every byte."""

    def read_quantized(self, name: str, box: Box) -> "Quantized | None":
        """The stored integers and scales of that part, or None if the weight has none."""


class InitialWeights:
    """A new model. Each tile of each weight has its own random stream.

    So a value follows from the seed and its position alone, and a rank draws only what it holds.
    """

    quantization = None

    def __init__(self, architecture: Architecture, seed: int) -> None:
        self.architecture, self.seed = architecture, seed
        self.files: set[Path] = set()

    def check_weights(self, rank: int = 0, ranks: int = 1, first_copy: bool = False) -> None:
        """It has no files that could be damaged."""

    def read_quantized(self, name: str, box: Box) -> None:
        return None

    def read(self, name: str, box: Box) -> Tensor:
        weight = self.architecture.weights[name]
        values = torch.zeros([len(indices) for indices in box])
        if weight.std and values.numel():
            grid = [range(axis.start // TILE, math.ceil(axis.stop / TILE)) for axis in box]
            for corner in itertools.product(*grid):
                tile = overlap(weight.whole, tuple(range(i * TILE, (i + 1) * TILE) for i in corner))
                stream = np.random.default_rng([self.seed, zlib.crc32(name.encode()), *corner])
                noise = stream.standard_normal([len(indices) for indices in tile], np.float32)
                part = overlap(box, tile)
                values[slices_within(box, part)] = torch.tensor(noise[slices_within(tile, part)])
        values.mul_(weight.std).add_(weight.mean)
        if weight.real_rows is not None:
            values[max(weight.real_rows - box[0].start, 0) :] = 0
        return values
