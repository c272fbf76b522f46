"""Contenders that take turns, each in a process of its own, and the tables of what they did."""

import argparse
import importlib.metadata
import multiprocessing
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection
from statistics import median
from typing import Any
from unittest.mock import patch

import psutil
import torch

from snakelm.core.ranks import current_rank
from snakelm.hardware.device import claim_device, device_name, peak_memory
from snakelm.launch.torchrun import run_on_ranks

CPU, CORES = torch.device("cpu"), len(os.sched_getaffinity(0))
# What `claim_device` asks of glibc, for a process that does not call it.
OUR_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
SETTLING_SECONDS = 0.2  # the last contender's threads spin this long before they sleep
PACKAGES = ("snakelm", "torch", "transformers", "ctranslate2", "llama-cpp-python", "snakemake")

Figures = dict[str, float]
Turns = Iterator[Any]


@dataclass(frozen=True)
class Contender:
    """`turns` sets up, warms up and yields its answer. Then it yields a turn's figures for ever."""

    name: str
    turns: Callable[[], Turns]
    environment: Mapping[str, str] = field(default_factory=dict)
    ranks: int = 1


@dataclass
class Result:
    answer: Any
    rounds: list[Figures] = field(default_factory=list)

    def median(self, key: str) -> float:
        return median(figures[key] for figures in self.rounds)

    def spread(self, key: str, form: str = ",.0f") -> str:
        values = [figures[key] for figures in self.rounds]
        return f"{median(values):{form}} ({min(values):{form}}-{max(values):{form}})"

    @property
    def peak_gb(self) -> float:
        return self.rounds[-1]["peak_gb"]


# Given a name, its answer and the first contender's: what is wrong with it, if anything.
Check = Callable[[str, Any, Any], str | None]


def race(contenders: Sequence[Contender], rounds: int, check: Check) -> dict[str, Result]:
    """The results of those whose answer is right. A ceiling's is None, and needs no check."""
    with ExitStack() as stack:
        asks = {each.name: stack.enter_context(_started(each)) for each in contenders}
        results: dict[str, Result] = {}
        for name, ask in asks.items():
            answer = ask()
            first = next(iter(results.values()), Result(answer)).answer
            if problem := answer is not None and check(name, answer, first):
                print(f"**{name} is wrong, and is not timed:** {problem}\n", flush=True)
            else:
                results[name] = Result(answer)
                _progress(f"ready: {name}")
        for number in range(rounds):
            for name in list(results)[:: -1 if number % 2 else 1]:
                time.sleep(SETTLING_SECONDS)
                results[name].rounds.append(figures := asks[name]())
                shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
                _progress(f"round {number + 1}: {name}: {shown}")
    return results


@contextmanager
def _started(contender: Contender) -> Iterator[Callable[[], Any]]:
    context = multiprocessing.get_context("spawn")
    near, far = zip(*(context.Pipe() for _ in range(contender.ranks)), strict=True)
    job = partial(_serve, contender.turns, far)
    process = context.Process(target=run_on_ranks, args=(job, contender.ranks))
    with patch.dict(os.environ, contender.environment):
        process.start()
    for pipe in far:
        pipe.close()

    def ask() -> Any:
        try:
            for pipe in near:
                pipe.send(None)
            first, *_ = [pipe.recv() for pipe in near]
        except (EOFError, ConnectionError):
            sys.exit(f"{contender.name} has died. If it left no message, memory ran out.")
        return first

    try:
        yield ask
    finally:
        for pipe in near:
            pipe.close()
        process.join()


def _serve(start: Callable[[], Turns], pipes: Sequence[Connection]) -> None:
    pipe, turns = pipes[current_rank().index], start()
    with suppress(EOFError, BrokenPipeError):
        pipe.recv()
        pipe.send(next(turns))
        while True:
            pipe.recv()
            pipe.send(next(turns) | {"peak_gb": peak_memory(CPU)[0] / 1e9})
    turns.close()


def timed(work: Callable[[], object]) -> Turns:
    work()  # a second warm-up: an optimiser's state comes late in the first, and the heap regrows
    while True:
        started = time.perf_counter()
        work()
        yield {"seconds": time.perf_counter() - started}


def ceiling(measure: Callable[[], float]) -> Contender:
    """It takes turns too, since the machine's speed drifts."""
    return Contender("ceiling", partial(_ceiling_turns, measure))


def _ceiling_turns(measure: Callable[[], float]) -> Turns:
    yield None
    while True:
        yield {"rate": measure()}


def _progress(line: str) -> None:
    print(f"  {time.strftime('%X')} {line}", file=sys.stderr, flush=True)


def common_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    return parser


def accelerator_parser(description: str) -> argparse.ArgumentParser:
    parser = common_parser(description)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    return parser


def print_device(options: argparse.Namespace) -> torch.device:
    """The one that `--device` names."""
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. `make bench-gpu DEVICE=cpu` tries the scripts without.")
    device = claim_device(current_rank(), options.device)
    if device != CPU:
        print(f"{device_name(device)}, {peak_memory(device)[1] / 2**30:.0f} GiB, beside", end=" ")
    print_machine(options)
    return device


def print_machine(options: argparse.Namespace) -> None:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    print(
        f"{CORES} cores of {device_name(CPU)} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads, {psutil.virtual_memory().total / 1e9:.0f} GB; "
        f"{', '.join(versions)}. Medians of {options.rounds}, with their ranges."
        + " These are trial sizes, whose figures mean nothing."
        * options.small,
        end="\n\n",
        flush=True,
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in chain([header, ["---"] + ["--:"] * (len(header) - 1)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def judged(
    value: float, least: float | None = None, most: float | None = None, form: str = ".2f"
) -> str:
    """The value, and beside it its goal, if it has one."""
    if least is not None:
        return f"{value:{form}} (at least {least:{form}}: {'met' if value >= least else 'missed'})"
    if most is not None:
        return f"{value:{form}} (at most {most:{form}}: {'met' if value <= most else 'missed'})"
    return f"{value:{form}}"
