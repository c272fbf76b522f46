"""What a rank does before it can run a model: joining the others, and loading its part."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import torch

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import InferenceConfig, ParallelConfig, Precision
from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.hardware.device import card_of
from snakelm.hardware.gemm_profile import GemmProfile, GemmTiming
from snakelm.hardware.precision import inference_precision
from snakelm.infer.gemm.profile import profile_mismatch
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.loading import LoadedModel, load_model
from snakelm.infer.quantizing import choose_quantization
from snakelm.kernels.native.library import native_notice
from snakelm.parallel.mesh import Mesh, open_mesh


@contextmanager
def open_ranks(
    settings: InferenceConfig, device: str, shared_folder: Path = Path(), replicas: int = 1
) -> Iterator[Mesh]:
    layout = ParallelConfig(data=replicas, tensor=settings.tensor, pipeline=settings.pipeline)
    with _libraries_off_stdout(), open_mesh(layout, device, shared_folder) as mesh:
        if mesh.rank == 0 and (notice := native_notice(mesh.device)):
            say(notice)
        yield mesh


def precision_on(mesh: Mesh, settings: InferenceConfig) -> Precision:
    return inference_precision(settings.dtype, card_of(mesh.device))


def load_on_rank(
    found: FoundModel,
    settings: InferenceConfig,
    workload: Workload,
    mesh: Mesh,
    profile: GemmProfile | None = None,
    prunes: bool = False,  # whether the logits of an output layer that is not quantised will be
) -> LoadedModel:
    """The checkpoint, and with it the mapped files, is let go on return."""
    checkpoint, dtype = found.open(), precision_on(mesh, settings)
    checkpoint.check_weights(mesh.rank, mesh.layout.ranks)
    mesh.barrier()
    timings = _usable_timings(profile, mesh, dtype)
    if prunes and not choose_quantization(checkpoint, settings.quantize):
        # Pruning beats every method that the profile timed, and needs the default layout.
        timings = [timing for timing in timings if timing.name != "logits"]
    with explain_full_memory("the weights", "Raise --tp or --pp, or use --quantize."):
        layout = mesh.tensor, mesh.pipeline
        model = load_model(
            checkpoint, workload, mesh.device, dtype, timings, *layout, settings.quantize
        )
    mesh.barrier()  # the group of all ranks has the patience for a slow disk; the others have not
    return model


def _usable_timings(
    profile: GemmProfile | None, mesh: Mesh, dtype: Precision
) -> Sequence[GemmTiming]:
    if profile is None:
        return []
    mismatch = profile_mismatch(profile, mesh.device, dtype)
    if mismatch and mesh.rank == 0:
        warn(f"ignoring the GEMM profile: {mismatch}")
    return [] if mismatch else profile.products


@contextmanager
def explain_full_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # a CPU's allocator has no class of its own
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise UserError(f"the device has no room for {what}. {remedy}") from None


@contextmanager
def _libraries_off_stdout() -> Iterator[None]:
    """Some builds of gloo and NCCL announce themselves on standard output, where the text goes.

    What Python prints still goes there.
    """
    sys.stdout.flush()
    with ExitStack() as undo:
        stdout = undo.enter_context(
            os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
        )
        os.dup2(2, 1)
        undo.callback(os.dup2, stdout.fileno(), 1)
        if sys.stdout is sys.__stdout__:
            undo.enter_context(redirect_stdout(stdout))
        yield
