"""What `snakelm plan` predicts, beside what training on this machine's CPU then measures.

python benchmarks/plan_accuracy.py [--only time|memory] [--rounds 3] [--development] [NAME ...]

The plan's only measurements are the doctor's, on its own fixed sizes, with as many ranks as the
configuration. It needs a quiet machine, and even that one's speed drifts. So in each round the
doctor's timings come just before a few of the real trainer's steps, on random tokens, and the round
with the median error is shown.

The planner was developed against DEVELOPMENT. Whoever changes it after seeing its errors on
HELD_OUT must move those there, and choose new ones.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from harness import judged, print_table
from tensor_memory import peak_tensor_bytes

from snakelm.checkpoint.manifest import TrainingState
from snakelm.config import ParallelConfig, RunConfig, parse_run
from snakelm.doctor.options import DoctorOptions, typical_run
from snakelm.doctor.session import run_doctor
from snakelm.launch.torchrun import run_on_ranks
from snakelm.models import Architecture, architecture_of
from snakelm.models.architecture import Example
from snakelm.models.weights import InitialWeights
from snakelm.parallel.mesh import Mesh, open_mesh
from snakelm.plan.machine import find_machine
from snakelm.plan.planner import plan_run
from snakelm.train.samples import stack_examples
from snakelm.train.trainer import Trainer

MEDIAN_TIME_GOAL, WORST_TIME_GOAL, MEMORY_GOAL = 0.07, 0.15, 0.05
WARM_UP_STEPS, STEPS = 2, 3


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
}
HELD_OUT = {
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
