"""Choosing this rank's device, setting the process up to use it well, and timing calls on it."""

import ctypes
import gc
import mmap
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from snakelm.config import Precision
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.core.ranks import DEVICE_VARIABLE, Rank, has_accelerator_driver, host_name
from snakelm.core.stop import SCRATCH_VARIABLE
from snakelm.hardware.card import Card, processor_name
from snakelm.hardware.table import full_name
from snakelm.hardware.visibility import VISIBILITY_VARIABLES, corrected_masks, mask_conflict

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_HUGE_HEAP_BYTES = 2**31 - 2**27  # below the threshold, or freeing it would give it back
_THREADS_ALONE = torch.get_num_threads()


def count_devices() -> int:
    """It must come before any other use of a device, since HIP reads its masks only once."""
    if torch.version.hip:
        if mask_conflict(os.environ):
            return 0  # PyTorch may raise an error instead
        os.environ.update(corrected_masks(os.environ))
    return torch.cuda.device_count()


def claim_device(rank: Rank, wanted: str = "auto") -> torch.device:
    """This rank's accelerator (CUDA and HIP both answer to "cuda"), or its share of the CPU."""
    _spare_the_collector()
    accelerators = 0 if wanted == "cpu" else count_devices()
    is_own_launch, promised = SCRATCH_VARIABLE in os.environ, os.environ.get(DEVICE_VARIABLE)
    may_use_cpu = wanted == "cpu" or (wanted == "auto" and not promised)
    if may_use_cpu and is_own_launch and 0 < accelerators < rank.count:
        if rank.index == 0:
            warn(f"{rank.count} ranks cannot share {accelerators} device(s), so they use the CPU")
    elif accelerators:
        masked = not is_own_launch and any(name in os.environ for name in VISIBILITY_VARIABLES)
        device = torch.device("cuda", accelerator_index(rank, accelerators, masked))
        torch.cuda.set_device(device)
        return device
    elif not may_use_cpu:
        raise _no_accelerator(promised)
    # Under an outside launcher the variable is meant for each rank; under ours, for all together.
    if "OMP_NUM_THREADS" not in os.environ or is_own_launch:
        torch.set_num_threads(max(1, _THREADS_ALONE // rank.local_count))
    _keep_freed_memory()
    if rank.count > 1:
        _wake_without_preempting()
    return torch.device("cpu")


def _no_accelerator(promised: str | None) -> UserError:
    if promised and not has_accelerator_driver():
        return UserError(
            f"config/site.yaml gives this job {promised} devices, but {host_name()} shows no "
            "driver for any. Check partition and runtime.devices in that file, or list the node "
            "under `exclude`. To use its CPUs, set train.device to cpu."
        )
    return UserError(
        f"PyTorch sees no {promised or 'CUDA or HIP'} device on {host_name()}. "
        "`snakelm doctor` looks for the cause."
    )


def accelerator_index(rank: Rank, visible: int, masked: bool) -> int:
    """A rank sees all of its node's devices or, through a launcher's wrapper, only its own."""
    if visible >= rank.local_count:
        return rank.local_index
    if visible == 1 and masked:
        return 0
    raise UserError(
        f"{rank.local_count} ranks need a device each, but this node shows {visible}. "
        "Use a smaller layout, or the CPU (train.device, or --device)."
    )


@cache
def _spare_the_collector() -> None:
    """Each full collection would go through all of PyTorch's objects, for a tenth of a second."""
    gc.freeze()


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault them in again.

    The heap's next 2 GB also get huge pages, which make streaming through them a tenth faster.
    """
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_HEAP_BYTES)
        if address := libc.malloc(size):  # it is not touched, and so takes no memory
            libc.madvise(ctypes.c_void_p(address & -mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(address))


def _wake_without_preempting() -> None:
    """Else gloo's socket thread interrupts the one that holds its lock, and spins on that lock.

    Threads that start later inherit the policy.
    """
    with suppress(OSError, AttributeError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def device_type(device: torch.device) -> str:
    return "hip" if device.type == "cuda" and torch.version.hip else device.type


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(processor_name(), is_cpu=True)
    shown = torch.cuda.get_device_properties(device.index)
    if not torch.version.hip:
        return Card(shown.name, is_ampere=shown.major >= 8)
    architecture = shown.gcnArchName.partition(":")[0]  # of gfx906:sramecc+:xnack-
    return Card(full_name(shown.name, architecture, shown.total_memory), architecture)


def device_name(device: torch.device) -> str:
    return card_of(device).name


def peak_memory(device: torch.device) -> tuple[int, int]:
    """The most bytes in tensors so far, and the device's. On a CPU: the process's, the host's."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device.index).total_memory
        return torch.cuda.max_memory_allocated(device.index), total
    peak, total = psutil.Process().memory_info().rss, psutil.virtual_memory().total
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            peak = 1024 * int(match[1])
    with suppress(OSError, ValueError):  # a container's limit, unless that is "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return peak, total


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device.index)


def seconds_per_call(call: Callable[[], object], device: torch.device, window: float) -> float:
    """The mean over about `window` seconds, or one call if that takes longer."""
    calls, burst = 0, 1
    synchronize(device)
    started = time.perf_counter()
    while True:
        for _ in range(burst):  # back to back, so that an accelerator's queue stays full
            call()
        synchronize(device)
        calls += burst
        elapsed = time.perf_counter() - started
        if elapsed >= window:
            return elapsed / calls
        burst = max(1, min(4 * calls, round(calls * (window / elapsed - 1))))
