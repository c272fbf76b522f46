"""Matmuls of a few rows on one accelerator: how fast each method reads GLM-130B's weights at TP 8.

python benchmarks/gpu_matmul.py [--device cuda] [--small]

It is the GEMM profile's race, which checks each method against fp64 first.
"""

from collections.abc import Iterator
from itertools import product

import harness
import torch
from gpu_decoding import COLD_BYTES, bandwidth_of

from snakelm.hardware.device import DTYPES, card_of
from snakelm.hardware.precision import inference_precision
from snakelm.infer.gemm.race import time_shapes
from snakelm.infer.gemm.shapes import Gemm

GEMMS = [
    Gemm("attention.qkv", 12288, 4608),
    Gemm("attention.out", 1536, 12288, bias=False),
    Gemm("mlp.up", 12288, 8192),
    Gemm("mlp.down", 4096, 12288, bias=False),
]
SMALL = [Gemm("mlp.up", 128, 64)]
# (bits, groups in a row). SAT's files have one, and by default they have a fixed size.
WEIGHTS = [(None, 1), (8, 1), (8, None), (4, 1), (4, None)]
ROWS = (1, 4, 16)


def rows(device: torch.device, bandwidth: float, small: bool) -> Iterator[list[str]]:
    precision = inference_precision("auto", card_of(device))
    dtype = DTYPES[precision]
    for (bits, groups), gemm in product(WEIGHTS, SMALL if small else GEMMS):
        shapes = [gemm.quantized(bits, groups).shape(m) for m in ROWS]
        kind = f"int{bits}, groups of {gemm.k // shapes[0].groups}" if bits else precision
        size = shapes[0].weight_bytes(dtype.itemsize)
        for timing in time_shapes(shapes, device, dtype, 1 if small else COLD_BYTES):
            rates = {name: 1000 * size / each for name, each in timing.milliseconds.items()}
            best = rates.pop(timing.winner)
            others = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in rates.items())
            figures = f"{best / 1e9:,.0f}", f"{best / bandwidth:.0%}"
            yield [kind, gemm.name, str(timing.m), timing.winner, *figures, others]


def main() -> None:
    options = harness.accelerator_parser(__doc__).parse_args()
    device = harness.print_device(options)
    header = ["Weights", "Matmul", "Rows", "Winner", "GB/s, less scales", "Of the bandwidth"]
    harness.print_table([*header, "Others"], rows(device, bandwidth_of(device), options.small))


if __name__ == "__main__":
    main()
