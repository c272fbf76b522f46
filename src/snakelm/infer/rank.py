"""What each rank of a generation does."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snakelm.checkpoint.detect import FoundModel
from snakelm.config import InferenceConfig, ParallelConfig, Precision
from snakelm.console import say, warn
from snakelm.infer.decoding import decode
from snakelm.infer.loading import choose_dtype, load_model
from snakelm.parallel.device import device_name
from snakelm.parallel.mesh import Mesh, open_mesh
from snakelm.perf.gemm_profile import profile_mismatch
from snakelm.perf.gemm_shapes import Workload
from snakelm.tracking.records import GemmProfile, GemmTiming, Generated, GeneratedText


def generate_ids(
    found: FoundModel,
    prompts: list[list[int]],
    settings: InferenceConfig,
    end_id: int | None,
    profile: GemmProfile | None,
    device: str,
    shared_folder: Path,
) -> Generated:
    """The samples' text is left empty: ranks have no tokenizer."""
    layout = ParallelConfig(tensor=settings.tensor)
    with _stdout_to_stderr(), open_mesh(layout, device, shared_folder) as mesh:
        checkpoint = found.open()
        if mesh.rank == 0:
            checkpoint.check_weights()
        mesh.barrier()
        dtype = choose_dtype(settings.dtype, mesh.device)
        workload = Workload.of(prompts, settings.max_new_tokens)
        timings = _usable_timings(profile, mesh, dtype)
        model = load_model(checkpoint, workload, mesh.device, dtype, timings, mesh.tensor)
        del checkpoint  # and with it the mapped files
        if mesh.rank == 0:
            methods = ", ".join(f"{name} ({way})" for name, way in model.gemm_methods.items())
            say(f"attention: {model.attention}; products: {methods}")
        # Libraries set themselves up at their first call, which should not count as prefill.
        decode(model, [prompts[0][:1]], InferenceConfig(max_new_tokens=1), end_id)
        decoded = decode(model, prompts, settings, end_id)
    return Generated(
        samples=[
            GeneratedText(prompt="", completion="", prompt_ids=ids, completion_ids=completion)
            for ids, completion in zip(prompts, decoded.completions, strict=True)
        ],
        prefill_ms=1000 * decoded.prefill_seconds,
        decode_tokens_per_second=decoded.tokens_per_second,
        device_name=device_name(mesh.device),
        dtype=dtype,
        tensor=settings.tensor,
        gemm_methods=model.gemm_methods,
    )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Some builds of gloo and NCCL announce themselves on standard output, where the text goes."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _usable_timings(profile: GemmProfile | None, mesh: Mesh, dtype: Precision) -> list[GemmTiming]:
    if profile is None:
        return []
    mismatch = profile_mismatch(profile, mesh.device, dtype)
    if mismatch and mesh.rank == 0:
        warn(f"ignoring the GEMM profile: {mismatch}")
    return [] if mismatch else profile.products
