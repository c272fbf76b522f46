"""Training on one accelerator: each family and precision, its MFU, and the planner's memory.

python benchmarks/gpu_training.py [--device cuda] [--micro-batch N] [--rounds 3] [--small]
"""

import gc
import math
import sys
import time
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import harness
import torch
from harness import Result, judged
from tensor_memory import peak_tensor_bytes
from training import FROM_THE_TOKENIZER, examples, small_sizes

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import RunConfig, parse_run
from snakelm.hardware.device import device_name, peak_memory
from snakelm.hardware.mfu import Hardware, find_peak, measured_peak, utilisation
from snakelm.infer.gemm.ceilings import measure_gemm_ceiling
from snakelm.models import architecture_of
from snakelm.models.weights import InitialWeights
from snakelm.parallel.mesh import open_mesh
from snakelm.plan.memory import training_memory
from snakelm.train.trainer import Trainer
from snakelm.train.verify import BOUNDS

LAST_START_SECONDS = 240  # compiling takes an unknown time, so later rows may be left out
MICRO_BATCHES = 4
LARGE = "llama, 1B"
LARGE_BYTES = 40e9  # of the smallest device that it is tried on
MFU_GOALS = {"gpt2": 0.4, LARGE: 0.45}  # with the default settings, where those mean bf16

_BASE = {"layers": 12, "hidden_size": 768, "heads": 12, "seq_length": 1024}
_T5_SMALL = {"layers": 6, "hidden_size": 512, "heads": 8, "target_length": 128, "vocab_size": 32128}
MODELS = {
    "gpt2": _BASE | FROM_THE_TOKENIZER["gpt2"],
    "llama": _BASE | {"kv_heads": 4, "vocab_size": 49152, "tied_head": True},
    "glm": _BASE | {"vocab_size": 50263},
    "t5": _BASE | _T5_SMALL | FROM_THE_TOKENIZER["t5_small"],
}
_LLAMA_3_2 = {"layers": 16, "hidden_size": 2048, "heads": 32, "kv_heads": 8, "ffn_size": 8192}
SHAPES = {name: sizes | {"family": name} for name, sizes in MODELS.items()}
SHAPES[LARGE] = SHAPES["llama"] | _LLAMA_3_2 | {"vocab_size": 128256, "seq_length": 2048}
_EAGER, _PLAIN = {"compile": False}, {"compile": False, "attention": "plain"}
# A model's first row is the reference for its others. Those that may compile come last.
ROWS = [
    *((family, _PLAIN | {"precision": "fp32"}) for family in MODELS),
    *((family, _PLAIN | {"precision": "fp16"}) for family in MODELS),
    ("gpt2", _EAGER | {"precision": "tf32"}),
    *((family, _EAGER) for family in MODELS),
    (LARGE, _PLAIN),  # fp32 would take a minute
    (LARGE, {}),
    *((family, {}) for family in MODELS),
]

ceiling_of = cache(measure_gemm_ceiling)


class Answer(NamedTuple):
    loss: float
    grad_norm: float


def run_of(name: str, train: dict[str, object], micro_batch: int, small: bool) -> RunConfig:
    model = SHAPES[name] | {"dropout": 0}
    if small:
        model |= small_sizes(model["family"])
    if name == LARGE:
        micro_batch = max(1, micro_batch // 4)
    batch = {"global_batch_size": MICRO_BATCHES * micro_batch, "micro_batch_size": micro_batch}
    train = train | batch | {"initial_loss_scale": 1024}
    return parse_run({"model": model, "train": train, "data": {"prefix": "unread"}})


def measure(
    model: str, run: RunConfig, kind: str, rounds: int, references: dict[str, Answer]
) -> list[str]:
    """A row of the table. It exits if the first step is not that of the model's reference."""
    architecture = architecture_of(run.model)
    with open_mesh(run.parallel, kind) as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        trainer.model.load(InitialWeights(architecture, run.train.seed))
        precision, attention = trainer.kernels.precision, trainer.kernels.attention
        name = [model, precision, attention, "yes" if trainer.is_compiled else "no"]
        batches = trainer.batches(partial(examples, architecture), 0)
        first = trainer.step(batches)
        result = Result(Answer(first.loss, first.grad_norm))
        expected = references.setdefault(model, result.answer)
        if not all(map(partial(math.isclose, rel_tol=BOUNDS[precision]), result.answer, expected)):
            sys.exit(f"{name} is wrong: it gives {result.answer}, and plain code {expected}")
        held = peak_tensor_bytes(trainer, lambda: batches)
        result.rounds += islice(harness.timed(partial(trainer.step, batches)), rounds)

    hardware = Hardware(device_name(mesh.device), precision, 1)
    peak = find_peak(hardware) or measured_peak(hardware, ceiling_of(mesh.device, precision))
    rate = run.train.global_batch_size / result.median("seconds")
    has_goal = (precision, run.train.compile) == ("bf16", None)
    mfu = utilisation(architecture.flops_per_sample, rate, 1, peak)
    planned = training_memory(run, architecture, precision, attention, kind).tensor_bytes
    return [
        *name,
        result.spread("seconds", ".3f"),
        f"{rate * architecture.tokens_per_sample:,.0f}",
        judged(mfu, MFU_GOALS.get(model) if has_goal else None, form=".1%"),
        f"{utilisation(architecture.flops_per_sample_causal, rate, 1, peak):.1%}",
        f"{peak.flops_per_rank / 1e12:.3g}, {'measured' if peak.measured else 'table'}",
        f"{held / 2**30:.2f}",
        f"{planned / held - 1:+.1%}",
    ]


def main() -> None:
    parser = harness.accelerator_parser(__doc__)
    parser.add_argument("--micro-batch", type=int, help="by default 16 from 40 GB on, else 4")
    options = parser.parse_args()
    device, started = harness.print_device(options), time.monotonic()
    micro_batch = options.micro_batch or (16 if peak_memory(device)[1] >= 40e9 else 4)
    print(f"{MICRO_BATCHES} micro-batches of {micro_batch} samples, without dropout.", end=" ")
    print(f"Those of {LARGE} have a quarter as many.\n")
    references: dict[str, Answer] = {}

    def row(model: str, train: dict[str, object]) -> list[str]:
        if time.monotonic() - started > LAST_START_SECONDS:
            return [model, "left out, for lack of time"]
        if model == LARGE and not options.small and peak_memory(device)[1] < LARGE_BYTES:
            return [model, "left out, for lack of memory"]
        gc.collect()
        torch.cuda.empty_cache()
        run = run_of(model, train, micro_batch, options.small)
        return measure(model, run, options.device, options.rounds, references)

    settings = ["Model", "Precision", "Attention", "Compiled"]
    speed = ["Step, s", "Tokens/s", "MFU", "Causal half left out", "Peak, TFLOP/s"]
    header = [*settings, *speed, "Tensors, GiB", "The planner's error"]
    harness.print_table(header, (row(*each) for each in ROWS))


if __name__ == "__main__":
    main()
