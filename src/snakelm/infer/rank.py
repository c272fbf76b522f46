"""What each rank of a generation does."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from statistics import fmean

import torch

from snakelm.config import InferenceConfig, ParallelConfig, Precision
from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.hardware.device import card_of, device_name
from snakelm.hardware.gemm_profile import GemmProfile, GemmTiming
from snakelm.hardware.mfu import find_bandwidth
from snakelm.hardware.precision import inference_precision
from snakelm.infer.decoding import Decoder, allows_pruning
from snakelm.infer.gemm.profile import profile_mismatch
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.generated import Generated, GeneratedText
from snakelm.infer.loading import LoadedModel, load_model
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.prompts import Prompt
from snakelm.infer.quantizing import choose_quantization
from snakelm.infer.request import Request
from snakelm.infer.streaming import Streamer
from snakelm.kernels import MOST_PRUNED_ROWS
from snakelm.kernels.native.library import native_notice, why_unavailable
from snakelm.models.prompting import Prompting
from snakelm.parallel.mesh import Mesh, open_mesh


def generate_on_rank(
    request: Request,
    stream: Callable[[str], None] | None,
    profile: GemmProfile | None,
    device: str,
    shared_folder: Path,
) -> Generated:
    settings, prompting = request.settings, request.processors.prompting
    prompts = [prompt.ids for prompt in request.prompts]
    with open_decoder(request, profile, device, shared_folder) as (mesh, model, dtype, decoder):
        streamer = Streamer(prompts, prompting, stream) if stream and mesh.rank == 0 else None
        completions = decoder.complete(prompts, streamer)
        timing = decoder.timing
        (read,) = mesh.sum([timing.weight_bytes + timing.cache_bytes])

    name = device_name(mesh.device)
    peak = find_bandwidth(
        name, mesh.hosts if mesh.device.type == "cpu" else settings.ranks, profile
    )
    traffic = read / timing.decode_seconds if timing.steps else None
    pairs = zip(request.prompts, completions, strict=True)
    return Generated(
        samples=[as_text(prompt, completion, prompting) for prompt, completion in pairs],
        prefill_ms=1000 * fmean(timing.prefill_seconds),
        decode_tokens_per_second=timing.tokens / timing.decode_seconds if timing.tokens else None,
        device_name=name,
        dtype=dtype,
        tensor=settings.tensor,
        pipeline=settings.pipeline,
        quantize=model.quantize,
        gemm_methods=model.gemm_methods,
        decode_bytes_per_second=traffic,
        bandwidth_share=traffic / peak.bytes_per_second if traffic and peak else None,
        bandwidth_basis=peak.basis if traffic and peak else None,
    )


@contextmanager
def open_decoder(
    request: Request, profile: GemmProfile | None, device: str, shared_folder: Path
) -> Iterator[tuple[Mesh, LoadedModel, Precision, Decoder]]:
    settings, prompting = request.settings, request.processors.prompting
    layout = ParallelConfig(tensor=settings.tensor, pipeline=settings.pipeline)
    with _libraries_off_stdout(), open_mesh(layout, device, shared_folder) as mesh:
        dtype = inference_precision(settings.dtype, card_of(mesh.device))
        with _explain_full_memory("the weights", "Raise --tp or --pp, or use --quantize."):
            model = _load(request, profile, mesh, dtype)
            # Libraries set themselves up at their first call, which should not count as prefill.
            warm_up = Decoder(model, InferenceConfig(max_new_tokens=2), LogitsProcessors(prompting))
            warm_up.complete([prompting.prepare(request.prompts[0].ids[:1])])

        decoder = Decoder(model, settings, request.processors)
        if mesh.rank == 0:
            say(_describe(model, decoder), "detail")
            if notice := native_notice(model.device):
                say(notice)
        with _explain_full_memory("the batch", "Lower --batch-size, --beams or --max-new-tokens."):
            yield mesh, model, dtype, decoder


def _load(
    request: Request, profile: GemmProfile | None, mesh: Mesh, dtype: Precision
) -> LoadedModel:
    """The checkpoint, and with it the mapped files, is let go on return."""
    settings, checkpoint = request.settings, request.found.open()
    checkpoint.check_weights(mesh.rank, settings.ranks)
    mesh.barrier()
    batch = [prompt.ids for prompt in request.prompts[: settings.batch_size]]
    timings = _usable_timings(profile, mesh, dtype)
    if (
        allows_pruning(settings, request.processors)
        and len(batch) <= MOST_PRUNED_ROWS
        and mesh.device.type == "cpu"
        and not why_unavailable()
        and not choose_quantization(checkpoint, settings.quantize)
    ):
        # Pruning beats every method that the profile timed, and needs the default layout.
        timings = [timing for timing in timings if timing.name != "logits"]
    model = load_model(
        checkpoint,
        Workload.of(batch, settings.max_new_tokens, settings.beams),
        mesh.device,
        dtype,
        timings,
        mesh.tensor,
        mesh.pipeline,
        quantize=settings.quantize,
    )
    mesh.barrier()  # the group of all ranks has the patience for a slow disk; the others have not
    return model


def _describe(model: LoadedModel, decoder: Decoder) -> str:
    """Which of the fast paths run."""
    methods = ", ".join(f"{name} ({way})" for name, way in model.gemm_methods.items())
    steps = "replayed from a graph" if decoder.uses_graph else "eager"
    line = f"attention: {model.attention}; GEMMs: {methods}; steps: {steps}"
    return f"{line}; logits: pruned" if decoder.pruner else line


def _usable_timings(profile: GemmProfile | None, mesh: Mesh, dtype: Precision) -> list[GemmTiming]:
    if profile is None:
        return []
    mismatch = profile_mismatch(profile, mesh.device, dtype)
    if mismatch and mesh.rank == 0:
        warn(f"ignoring the GEMM profile: {mismatch}")
    return [] if mismatch else profile.products


def as_text(prompt: Prompt, completion: list[int], prompting: Prompting) -> GeneratedText:
    spans = prompting.spans(prompt.ids, completion)
    return GeneratedText(
        prompt=prompt.text,
        completion="".join(piece for piece, generated in spans if generated),
        prompt_ids=prompt.ids,
        completion_ids=completion,
        spans=spans,
    )


@contextmanager
def _explain_full_memory(what: str, remedy: str) -> Iterator[None]:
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
