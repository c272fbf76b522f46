"""What `snakelm plan` predicts, beside what training on this machine's CPU then measures.

python benchmarks/plan_accuracy.py [--only time|memory] [--rounds 9] [--development] [NAME ...]

The plan's only measurements are the doctor's, on its own fixed sizes, with as many ranks as the
configuration. It needs a quiet machine, and even that one's speed drifts. So in each round the
doctor's timings come just before a few of the real trainer's steps, on random tokens, and the round
with the median error is shown.

The planner was developed against DEVELOPMENT. Whoever changes it after seeing its errors on
HELD_OUT must move those there, and choose new ones.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import judged, print_table
from tensor_memory import peak_tensor_bytes

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import ParallelConfig, RunConfig, parse_run
from snakelm.doctor.kernel_timing import measure_kernels
from snakelm.doctor.network import measure_link
from snakelm.hardware.diagnosis import Device, Diagnosis, KernelRates, RankResult
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import Architecture, architecture_of
from snakelm.models.architecture import Example
from snakelm.models.weights import InitialWeights
from snakelm.parallel.mesh import Mesh, open_mesh
from snakelm.parallel.runners import MicroBatch
from snakelm.plan.machine import Machine, find_machine
from snakelm.plan.planner import plan_run
from snakelm.plan.schema import TrainingPlan
from snakelm.train.samples import stack_examples
from snakelm.train.trainer import Trainer

GOALS = {"time": {median: 0.07, max: 0.15}, "memory": {max: 0.05}}
WARM_UP_STEPS, STEPS = 2, 3
ROUGH_FLOPS = 1e11
PRELOAD = ["snakelm.train.trainer", "snakelm.doctor.rank"]


class Comparison(NamedTuple):
    predicted: float
    measured: float


def configuration(family: str, sizes: str, batch: str, **keys: Any) -> RunConfig:
    """`sizes` are layers, width, heads, length and vocabulary. `batch` is global x micro."""
    names = ("layers", "hidden_size", "heads", "seq_length", "vocab_size")
    model = dict(zip(names, map(int, sizes.split()), strict=True)) | {"family": family}
    whole, micro = map(int, batch.split("x"))
    train = {"global_batch_size": whole, "micro_batch_size": micro, "device": "cpu"}
    train |= {key: keys.pop(key) for key in ("recompute", "optimizer") if key in keys}
    parallel = {key: keys.pop(key) for key in ParallelConfig.model_fields if key in keys}
    sections = {"model": model | keys, "train": train, "parallel": parallel}
    return parse_run(sections | {"data": {"prefix": "never-read"}})


DEVELOPMENT = {
    "demo": configuration("gpt2", "2 128 4 128 50257", "8x8"),
    "gpt2": configuration("gpt2", "4 384 6 256 8192", "4x2"),
    "gpt2-dropout": configuration("gpt2", "3 256 8 512 4096", "4x4", dropout=0.1),
    "glm-recompute": configuration("glm", "4 384 6 192 4096", "6x3", recompute=True),
    "t5": configuration("t5", "3 320 5 256 8192", "6x6"),
    "llama": configuration("llama", "4 256 8 256 4096", "4x2", kv_heads=2, qk_norm=True),
    "experts": configuration("llama", "2 256 4 256 2048", "4x2", experts=16, ffn_size=384),
    "gpt2-muon": configuration("gpt2", "2 384 6 256 2048", "4x4", optimizer="muon"),
    "gpt2-dp": configuration("gpt2", "4 320 5 384 8192", "4x1", data=2, zero=1),
    "glm-tp": configuration("glm", "3 448 8 256 4096", "4x4", tensor=2),
    "gpt2-pp": configuration("gpt2", "6 384 4 128 4096", "8x2", pipeline=2),
    "t5-zero3": configuration("t5", "2 384 6 320 4096", "8x2", gated=True, data=2, zero=3),
    "llama-dp": configuration("llama", "4 256 4 256 4096", "4x2", data=2),
    "gpt2-sp": configuration("gpt2", "4 256 4 256 4096", "4x1", tensor=2, sequence=True),
    "llama-pp": configuration(
        "llama", "8 192 3 128 2048", "8x2", pipeline=2, schedule="interleaved"
    ),
    "experts-ep": configuration("llama", "3 256 4 256 2048", "4x1", experts=4, data=2, expert=2),
    "llama-cp": configuration("llama", "3 256 4 1024 2048", "1x1", kv_heads=2, context=2),
    "gpt2-1": configuration("gpt2", "5 256 4 384 12288", "4x2"),
    "llama-recompute": configuration(
        "llama", "4 320 8 256 6144", "6x3", kv_heads=4, recompute=True
    ),
    "t5-dropout": configuration("t5", "2 256 4 384 6144", "6x2", dropout=0.1),
    "experts-shared": configuration(
        "llama", "3 320 5 192 4096", "6x6", experts=8, ffn_size=448, shared_experts=1
    ),
    "llama-muon": configuration("llama", "3 288 6 320 3072", "6x3", optimizer="muon"),
    "glm-dp": configuration("glm", "4 288 6 256 6144", "8x2", data=2),
    "llama-zero2": configuration("llama", "3 384 6 192 5120", "8x2", kv_heads=3, data=2, zero=2),
    "t5-tp": configuration("t5", "2 384 8 256 6144", "6x3", tensor=2),
    "llama-tp-sp": configuration("llama", "3 384 8 320 4096", "4x2", tensor=2, sequence=True),
    "glm-pp": configuration("glm", "6 288 4 192 3072", "12x2", pipeline=2),
    "experts-ep-recompute": configuration(
        "llama", "2 320 4 320 3072", "8x2", experts=8, data=2, expert=2, zero=1, recompute=True
    ),
    "gpt2-cp": configuration("gpt2", "3 320 8 768 4096", "2x1", context=2, zero=1),
}
HELD_OUT = {
    "gpt2-wide": configuration("gpt2", "2 576 9 320 10240", "4x2"),
    "llama-window": configuration("llama", "4 336 7 512 5120", "3x3", sliding_window=192),
    "glm-dropout": configuration("glm", "3 368 4 288 7168", "6x2", dropout=0.1),
    "t5-recompute": configuration("t5", "2 400 5 352 5120", "6x3", recompute=True),
    "experts-top3": configuration(
        "llama", "3 288 3 224 5120", "8x4", experts=6, experts_per_token=3, ffn_size=400
    ),
    "gpt2-dp-muon": configuration("gpt2", "3 304 4 288 5120", "8x2", data=2, optimizer="muon"),
    "llama-zero3": configuration("llama", "3 432 9 288 3072", "8x4", kv_heads=3, data=2, zero=3),
    "gpt2-tp": configuration("gpt2", "3 480 10 224 7168", "6x3", tensor=2),
    "t5-pp": configuration("t5", "3 336 6 288 3072", "12x2", pipeline=2),
    "experts-tp": configuration("llama", "2 384 4 288 5120", "6x3", experts=4, tensor=2),
    "experts-ep-zero1": configuration(
        "llama", "3 272 4 256 7168", "12x3", experts=6, ffn_size=544, data=2, expert=2, zero=1
    ),
    "llama-cp-gqa": configuration("llama", "3 400 10 896 6144", "2x2", kv_heads=2, context=2),
}


def random_samples(architecture: Architecture, positions: range) -> Example:
    """From the whole vocabulary, so that a new router spreads them over the experts."""
    texts = np.random.default_rng(positions.start).integers(
        2, architecture.vocab_size - 200, (len(positions), architecture.text_length)
    )
    return stack_examples(architecture, texts, 0, positions)


@contextmanager
def trainer_of(run: RunConfig, folder: Path) -> Iterator[tuple[Trainer, Sequence[MicroBatch]]]:
    architecture = architecture_of(run.model)
    with open_mesh(run.parallel, "cpu", folder) as mesh:
        trainer = Trainer(architecture, run, mesh, TrainingState(data_fingerprint="", settings={}))
        trainer.model.load(InitialWeights(architecture, run.train.seed))
        yield trainer, trainer.batches(partial(random_samples, architecture), 0)


def examine(mesh: Mesh) -> Diagnosis:
    """The doctor's timings, without its checks."""
    mesh.barrier()
    device = Device(name="cpu", type="cpu", table_entry=None, memory_bytes=0, free_bytes=0)
    kernels = measure_kernels(mesh.device, "fp32", "fused", ROUGH_FLOPS).model_dump_json().encode()
    diagnosis = Diagnosis(
        within_node=measure_link(mesh.device, None) if mesh.layout.ranks > 1 else None
    )
    for rank, size in enumerate(mesh.gather(len(kernels))):
        own = list(kernels) if rank == mesh.rank else [0] * int(size)
        rates = KernelRates.model_validate_json(bytes(mesh.sum_(torch.tensor(own)).tolist()))
        result = RankResult(
            rank=rank, host="", device=device, gemm_flops={}, attention={}, kernels=rates
        )
        diagnosis.ranks.append(result)
    return diagnosis


def step_seconds(trainer: Trainer, batches: Sequence[MicroBatch]) -> float:
    started = time.perf_counter()
    trainer.step(batches)
    return time.perf_counter() - started


def compare_times(run: RunConfig, rounds: int, folder: Path) -> list[Comparison]:
    found = []
    with trainer_of(run, folder) as (trainer, batches):
        for _ in range(WARM_UP_STEPS):
            trainer.step(batches)
        for _ in range(rounds):
            plan = training_plan(run, replace(find_machine("cpu"), diagnosis=examine(trainer.mesh)))
            trainer.mesh.barrier()
            measured = median(step_seconds(trainer, batches) for _ in range(STEPS))
            found.append(Comparison(plan.step_seconds, measured))
    return found


def compare_memory(run: RunConfig, _: int, folder: Path) -> list[Comparison]:
    with trainer_of(run, folder) as (trainer, batches):
        measured = max(trainer.mesh.gather(peak_tensor_bytes(trainer, lambda: batches)))
    return [Comparison(training_plan(run, find_machine("cpu")).memory.peak_bytes, measured)]


def training_plan(run: RunConfig, machine: Machine) -> TrainingPlan:
    plan = plan_run(run, machine).training
    assert plan is not None
    return plan


@contextmanager
def cores_awake() -> Iterator[None]:
    """A virtual machine gives an idle core to its host, and may wait milliseconds to get it back.

    These loops run only where nothing else would.
    """
    spin = ["chrt", "--idle", "0", sys.executable, "-c", "while True: pass"]
    loops = [
        subprocess.Popen(["taskset", "--cpu-list", str(core), *spin])
        for core in os.sched_getaffinity(0)
    ]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def report(runs: dict[str, RunConfig], kind: str, rounds: int) -> None:
    compare, unit, size = {
        "time": (compare_times, "ms", 1e-3),
        "memory": (compare_memory, "MiB", 2**20),
    }[kind]
    errors = []

    def row(name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            work = partial(compare, runs[name], rounds, Path(folder))
            found = sorted(run_on_ranks(work, runs[name].parallel.ranks, PRELOAD), key=error)
        shown = found[len(found) // 2]
        errors.append(abs(error(shown)))
        return [f"`{name}`", *(f"{each / size:,.0f}" for each in shown), f"{error(shown):+.1%}"]

    print_table(["Configuration", f"Predicted {unit}", "Measured", "Error"], map(row, runs))
    for summary, goal in GOALS[kind].items():
        figure = judged(summary(errors), most=goal, form=".1%")
        print(f"The {summary.__name__} error in {kind}: {figure}\n")


def error(comparison: Comparison) -> float:
    return comparison.predicted / comparison.measured - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="of a configuration")
    parser.add_argument("--only", choices=list(GOALS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--let-cores-sleep", action="store_true")
    options, known = parser.parse_args(), DEVELOPMENT | HELD_OUT
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {unknown.pop()}. Choose among {', '.join(known)}")
    names = options.names or (DEVELOPMENT if options.development else HELD_OUT)
    with nullcontext() if options.let_cores_sleep else cores_awake():
        for kind in [options.only] if options.only else GOALS:
            report({name: known[name] for name in names}, kind, options.rounds)


if __name__ == "__main__":
    main()
