"""Decoding at batch 1 on one accelerator: graphed steps against eager ones, and the bandwidth.

Each matmul goes by the method that wins a GEMM profile's race.

python benchmarks/gpu_decoding.py [--device cuda] [--rounds 3] [--small]
"""

import gc
import sys
from collections.abc import Iterator

import harness
import torch
from forcing import forced_logits
from gpu_training import MODELS
from harness import Result, judged
from training import small_sizes

from snakelm.config import InferenceConfig, ModelConfig
from snakelm.hardware.device import DTYPES, card_of, device_name
from snakelm.hardware.mfu import find_bandwidth
from snakelm.hardware.precision import inference_precision
from snakelm.infer.decoding import Decoder, Timing
from snakelm.infer.gemm.ceilings import measure_bandwidth
from snakelm.infer.gemm.race import time_shapes
from snakelm.infer.gemm.shapes import Workload, gemms_of
from snakelm.infer.loading import load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.quantizing import Quantization
from snakelm.kernels.quantized import BITS
from snakelm.models import architecture_of
from snakelm.models.sharding import Box

LARGE = "gpt2, 7B"
SHAPES = {name: sizes | {"family": name} for name, sizes in MODELS.items()}
SHAPES[LARGE] = SHAPES["gpt2"] | {"layers": 32, "hidden_size": 4096, "heads": 32}
SHAPES["llama, 8B"] = SHAPES[LARGE] | {
    "family": "llama",
    "kv_heads": 8,
    "ffn_size": 14336,
    "vocab_size": 128256,
}
ROWS = [*((name, None) for name in SHAPES), (LARGE, "int8"), (LARGE, "int4")]
BANDWIDTH_GOAL = 0.75  # of the large model, graphed, in 16 bits
INT8_GOAL = 1.6  # times its tokens a second
COLD_BYTES = 2**28  # more than any cache holds
MOST_DIFFERENCE = 0.05  # between the logits of graphed and eager steps, relative


class DrawnOnDevice:
    """Random weights. A host would take minutes to draw billions."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.architecture, self._stream = architecture_of(config), torch.Generator(device)

    def read(self, name: str, box: Box) -> torch.Tensor:
        weight, stream = self.architecture.weights[name], self._stream
        noise = torch.randn([len(axis) for axis in box], generator=stream, device=stream.device)
        return noise.mul_(weight.std).add_(weight.mean)


def turn(decoder: Decoder, prompt: list[int]) -> harness.Figures:
    decoder.timing = timing = Timing()
    decoder.complete([prompt])
    return {
        "tokens_per_second": timing.tokens / timing.decode_seconds,
        "bytes_per_second": (timing.weight_bytes + timing.cache_bytes) / timing.decode_seconds,
    }


def measure(
    weights: DrawnOnDevice, quantize: Quantization | None, device: torch.device, rounds: int
) -> dict[bool, Result]:
    """By whether steps are graphed. It exits if their logits differ."""
    length = new_tokens = min(128, weights.architecture.config.seq_length // 3)
    prompting = weights.architecture.prompting(None)
    prompting.end_ids.clear()
    prompt = prompting.prepare(range(2, 2 + length))
    dtype = inference_precision("auto", card_of(device))
    workload = Workload.of([prompt], new_tokens)
    gemms = [each.quantized(BITS.get(quantize)) for each in gemms_of(weights.architecture, 1)]
    shapes = [gemm.shape(m) for gemm in gemms for m in dict(gemm.calls(workload))]
    cold_bytes = COLD_BYTES if device.type == "cuda" else 1
    timings = list(time_shapes(shapes, device, DTYPES[dtype], cold_bytes))
    model = load_model(weights, workload, device, dtype, timings, quantize=quantize)
    methods = ", ".join(sorted(set(model.gemm_methods.values())))
    decoders = {
        graph: Decoder(
            model,
            InferenceConfig(greedy=True, max_new_tokens=new_tokens, graph=graph),
            LogitsProcessors(prompting),
        )
        for graph in (True, False)
    }
    if not decoders[True].uses_graph:
        sys.exit(f"{device_name(device)} failed the trial of a graphed step")
    graphed, eager = (
        forced_logits(model, [prompting.prefix(prompt)], range(4), graph) for graph in decoders
    )
    if not (difference := (graphed - eager).norm() / eager.norm()) <= MOST_DIFFERENCE:
        sys.exit(f"graphed steps are wrong: their logits are off by {difference:.1%}")
    results = {graph: Result((quantize or dtype, methods)) for graph in decoders}
    for _ in range(rounds):
        for graph, decoder in decoders.items():
            results[graph].rounds.append(turn(decoder, prompt))
    return results


def rows(device: torch.device, bandwidth: float, rounds: int, small: bool) -> Iterator[list[str]]:
    unquantized: dict[str, float] = {}
    for name, quantize in ROWS:
        gc.collect()
        torch.cuda.empty_cache()
        sizes = SHAPES[name] | (small_sizes(SHAPES[name]["family"]) if small else {})
        results = measure(DrawnOnDevice(ModelConfig(**sizes), device), quantize, device, rounds)
        graphed, eager = (results[graph].median("tokens_per_second") for graph in (True, False))
        goal = BANDWIDTH_GOAL if (name, quantize) == (LARGE, None) else None
        speed_up = graphed / unquantized.setdefault(name, graphed)
        yield [
            name,
            *results[True].answer,
            *(results[graph].spread("tokens_per_second", ",.1f") for graph in (True, False)),
            f"{graphed / eager:.2f}",
            judged(results[True].median("bytes_per_second") / bandwidth, goal, form=".0%"),
            judged(speed_up, INT8_GOAL if quantize == "int8" else None) if quantize else "",
        ]


def bandwidth_of(device: torch.device) -> float:
    """It also prints its basis."""
    known = find_bandwidth(device_name(device), 1, None)
    bandwidth = known.bytes_per_second if known else measure_bandwidth(device)
    basis = known.basis if known else f"{bandwidth / 1e9:,.1f} GB/s (measured)"
    print(f"The weights are random. The memory's bandwidth is {basis}.\n")
    return bandwidth


def main() -> None:
    options = harness.accelerator_parser(__doc__).parse_args()
    device = harness.print_device(options)
    bandwidth = bandwidth_of(device)
    speeds = ["Graphed, tokens/s", "Eager", "Ratio", "Of the bandwidth", "Times unquantised"]
    header = ["Model", "Weights", "Methods", *speeds]
    harness.print_table(header, rows(device, bandwidth, options.rounds, options.small))


if __name__ == "__main__":
    main()
