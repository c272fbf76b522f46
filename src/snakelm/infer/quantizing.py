"""Quantising a model as it loads, from its weights alone. Any layout gets the same numbers."""

from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from snakelm.kernels import OUTPUT_BITS
from snakelm.kernels.quantized import BITS, Quantized, default_groups, quantize, row_blocks
from snakelm.models.equalized import Equalized, importance_of, whole_groups
from snakelm.models.sharding import Box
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
    return source if kind in (None, _stored_quantization(source)) else Equalized(source)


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
    whole, size = whole_groups(columns, source.architecture.weights[name].shape[1], bits)
    weight = source.read(name, (rows, whole)).to(device)
    importance = importance_of(source, name, whole, bits)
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
    # Every dtype holds these, so the integers are the same for all.
    mean, spread = (each.half().bfloat16().to(device, dtype) for each in (mean, spread))
    weight, groups = source.read(name, box), default_groups(len(columns), OUTPUT_BITS)
    parts = [
        quantize((weight[rows].to(device).float() - mean) / spread, OUTPUT_BITS, groups)
        for rows in row_blocks(weight)
    ]
    values, scales = torch.cat([p.values for p in parts]), torch.cat([p.scales for p in parts])
    return Standardized(Quantized(values, scales, OUTPUT_BITS), mean, spread)


def _stored_quantization(source: WeightSource) -> Quantization | None:
    return getattr(source, "quantization", None)  # only files can have one
