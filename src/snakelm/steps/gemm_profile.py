"""The gemm_profile step: the fastest method for each GEMM, and the device's ceilings."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from snakelm.checkpoint.detect import find_model
from snakelm.config import InferenceConfig, Precision, RunConfig, RunFolder
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.core.events import log_step, read_events
from snakelm.core.files import write_text
from snakelm.data.store import DataStore
from snakelm.hardware.best_ceilings import CEILINGS_FOLDER, Ceiling, CeilingKind, keep_best
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.precision import inference_precision
from snakelm.report.schema import Metrics
from snakelm.steps.registry import RUN, Step
from snakelm.steps.resources import (
    ALL_CORES,
    Resources,
)

if TYPE_CHECKING:
    from snakelm.infer.gemm.shapes import Gemm, Workload
    from snakelm.models.weights import StoredModel

# A profile outlives the prompts that it was made for, so these are timed besides.
_USUAL_WORKLOADS = ((1, 128, 2), (4, 4, 2), (16, 1, 2))


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    from snakelm.hardware.device import card_of
    from snakelm.infer.gemm.ceilings import ceiling_threads
    from snakelm.infer.gemm.config import Problem, format_config
    from snakelm.infer.gemm.profile import claim_one_rank, profile_shapes
    from snakelm.infer.gemm.shapes import Workload

    settings = run.inference
    tags = settings.model_dump(include={"tensor", "pipeline", "dtype", "quantize"})
    with log_step(folder.events("gemm_profile"), tags=tags) as log:
        model, workload = find_model(folder.model).open(), _workload(folder, settings)
        device = claim_one_rank(settings.ranks, run.train.device)
        dtype = inference_precision(settings.dtype, card_of(device))
        config, gemms = model.architecture.config, _gemms(model, settings)
        last_stack = model.architecture.spec.stacks[-1]
        decoding = len(last_stack.layers) if config.has_encoder else config.depth
        heads, layers = config.heads, min(decoding, math.ceil(config.depth / settings.pipeline))
        problem = Problem(workload, heads, config.head_size, settings.tensor, gemms, layers)
        usual = [Workload(*sizes) for sizes in _USUAL_WORKLOADS]
        shapes = problem.shapes() + [
            gemm.shape(m)
            for gemm in gemms
            for each in (workload, *usual)
            for m, _ in gemm.calls(each)
        ]
        ceilings = [dtype, *_training_precision(folder)]
        profile = profile_shapes(shapes, device, dtype, problem.weight_bytes(dtype), ceilings)
        profile = _with_best_ceilings(profile, ceiling_threads(device), folder, store)
        config_file = folder.gemm_profile.with_name(GemmProfile.CONFIG_FILE)
        write_text(config_file, format_config(problem, profile))
        profile.write(folder.gemm_profile)
        log.metrics["shapes"] = len(profile.products)
        log.metrics["memory_gb_per_second"] = profile.memory_bytes_per_second / 1e9
        for precision, flops in profile.ceiling_flops.items():
            log.metrics[f"ceiling_gflops_{precision}"] = flops / 1e9
    rates = ", ".join(f"{f / 1e9:,.1f} GFLOP/s in {p}" for p, f in profile.ceiling_flops.items())
    say(
        f"timed {len(profile.products)} shapes; ceilings: {rates}, "
        f"{profile.memory_bytes_per_second / 1e9:,.1f} GB/s from memory",
        "result",
    )


def _with_best_ceilings(
    profile: GemmProfile, threads: int | None, folder: RunFolder, store: DataStore
) -> GemmProfile:
    """Runs share theirs through the store. Each keeps its own too, since it may outlive that."""
    name, own = profile.device_name, folder.gemm_profile.with_name(CEILINGS_FOLDER)
    if not own.exists() and (reported := _reported_ceiling(folder, name, threads)):
        keep_best(own, reported)

    def best(kind: CeilingKind, rate: float) -> float:
        measured = Ceiling(device_name=name, threads=threads, kind=kind, per_second=rate)
        return keep_best(own, keep_best(store.root / CEILINGS_FOLDER, measured)).per_second

    return profile.model_copy(
        update={
            "ceiling_flops": {kind: best(kind, f) for kind, f in profile.ceiling_flops.items()},
            "memory_bytes_per_second": best("memory", profile.memory_bytes_per_second),
        }
    )


def _reported_ceiling(folder: RunFolder, name: str, threads: int | None) -> Ceiling | None:
    """All that an earlier release kept. It lacks its threads, which are taken to be today's."""
    with suppress(UserError):
        used = Metrics.read(folder.metrics).device
        if used and used.name == name and used.ceiling_flops:
            rate = used.ceiling_flops * (used.count / used.hosts if threads else 1)
            return Ceiling(device_name=name, threads=threads, kind=used.precision, per_second=rate)
    return None


def _workload(folder: RunFolder, settings: InferenceConfig) -> "Workload":
    """The first batch of the inference step."""
    from snakelm.infer.gemm.shapes import Workload
    from snakelm.infer.request import make_request

    try:
        request = make_request(folder.model, settings.as_chosen())
    except UserError:  # inference will refuse it. Mending a prompt must not need a new profile
        return Workload(*_USUAL_WORKLOADS[0])
    batch = [prompt.ids for prompt in request.prompts[: request.settings.batch_size]]
    return Workload.of(batch, request.settings.max_new_tokens, request.settings.beams)


def _gemms(model: "StoredModel", settings: InferenceConfig) -> list["Gemm"]:
    """As a rank will hold them. Of the model's weights, at most a row of each kind is read."""
    import torch

    from snakelm.infer.gemm.shapes import gemms_of
    from snakelm.infer.quantizing import choose_quantization, quantized_part
    from snakelm.kernels.quantized import BITS

    quantize = choose_quantization(model, settings.quantize)
    gemms = []
    for gemm in gemms_of(model.architecture, settings.tensor):
        if quantize and not gemm.last_position_only:
            name = f"{gemm.modules[0]}.weight"
            box = (range(1), range(gemm.k))
            row = quantized_part(model, name, box, quantize, torch.device("cpu"))
            gemm = gemm.quantized(BITS[quantize], groups=row.scales.size(1))
        elif quantize:
            gemm = gemm.quantized(BITS[quantize])
        gemms.append(gemm)
    return gemms


def _training_precision(folder: RunFolder) -> list[Precision]:
    """What `train.precision` came to, if this run trained. Its MFU may need that ceiling."""
    from snakelm.hardware.device import DTYPES

    starts = [e for e in read_events(folder.events("pretrain")) if e["event"] == "start"]
    precision = starts[-1]["tags"].get("precision") if starts else None
    return [precision] if precision in DTYPES else []


STEP = Step(
    run_step,
    place="device",
    outputs=[RUN.gemm_profile],
    inputs=lambda job: [job.folder.model],
    settings=lambda run, folder: run.inference.model_dump(
        include={"tensor", "pipeline", "dtype", "quantize", "beams"}
    ),
    resources=Resources(threads=ALL_CORES),
)
