"""A CPU's cores, and how the ranks of a host share them. Imports no torch."""

import os

import psutil


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return cores


def cores_of_a_rank(cores: int, ranks: int) -> float:
    """Each has as many threads as the others, and one at least."""
    return cores // ranks or cores / ranks
