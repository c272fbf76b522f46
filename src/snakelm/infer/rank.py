"""What each rank of a generation does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from snakelm.config import InferenceConfig, Precision
from snakelm.core.console import say
from snakelm.hardware.device import device_name
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.mfu import find_bandwidth
from snakelm.infer.decoding import Decoder
from snakelm.infer.gemm.shapes import Workload
from snakelm.infer.generated import Generated, GeneratedText
from snakelm.infer.loading import LoadedModel
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.prompts import Prompt
from snakelm.infer.request import Request
from snakelm.infer.sampling import allows_pruning
from snakelm.infer.session import explain_full_memory, load_on_rank, open_ranks, precision_on
from snakelm.infer.streaming import Streamer
from snakelm.kernels import MOST_PRUNED_ROWS
from snakelm.kernels.native.library import why_unavailable
from snakelm.models.prompting import Prompting
from snakelm.parallel.mesh import Mesh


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
        if settings.speculate and mesh.rank == 0:
            kept = timing.drafted - timing.rejected
            say(f"speculation kept {kept:,} of {timing.drafted:,} drafted tokens", "detail")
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
        graph=decoder.uses_graph,
        decode_bytes_per_second=traffic,
        bandwidth_share=traffic / peak.bytes_per_second if traffic and peak else None,
        bandwidth_basis=peak.basis if traffic and peak else None,
    )


@contextmanager
def open_decoder(
    request: Request, profile: GemmProfile | None, device: str, shared_folder: Path
) -> Iterator[tuple[Mesh, LoadedModel, Precision, Decoder]]:
    settings, prompting = request.settings, request.processors.prompting
    with open_ranks(settings, device, shared_folder) as mesh:
        model = _load(request, profile, mesh)
        with explain_full_memory("the batch", "Lower --batch-size, --beams or --max-new-tokens."):
            # Libraries set themselves up at their first call, which should not count as prefill.
            warm_up = Decoder(model, InferenceConfig(max_new_tokens=2), LogitsProcessors(prompting))
            warm_up.complete([prompting.prepare(request.prompts[0].ids[:1])])
            decoder = Decoder(model, settings, request.processors)
            if mesh.rank == 0:
                say(_describe(model, decoder), "detail")
            yield mesh, model, precision_on(mesh, settings), decoder


def _load(request: Request, profile: GemmProfile | None, mesh: Mesh) -> LoadedModel:
    settings = request.settings
    batch = [prompt.ids for prompt in request.prompts[: settings.batch_size]]
    prunes = (
        allows_pruning(settings, request.processors)
        and len(batch) <= MOST_PRUNED_ROWS
        and mesh.device.type == "cpu"
        and not why_unavailable()
    )
    workload = Workload.of(batch, settings.max_new_tokens, settings.beams)
    return load_on_rank(request.found, settings, workload, mesh, profile, prunes)


def _describe(model: LoadedModel, decoder: Decoder) -> str:
    """Which of the fast paths run."""
    methods = ", ".join(f"{name} ({way})" for name, way in model.gemm_methods.items())
    steps = "replayed from a graph" if decoder.uses_graph else "eager"
    steps += f", since {model.why_eager}" if model.why_eager else ""
    line = f"attention: {model.attention}; GEMMs: {methods}; steps: {steps}"
    return f"{line}; logits: pruned" if decoder.pruner else line


def as_text(prompt: Prompt, completion: list[int], prompting: Prompting) -> GeneratedText:
    spans = prompting.spans(prompt.ids, completion)
    return GeneratedText(
        prompt=prompt.text,
        completion="".join(piece for piece, generated in spans if generated),
        prompt_ids=prompt.ids,
        completion_ids=completion,
        spans=spans,
    )
