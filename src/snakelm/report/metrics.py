"""metrics.json: a run's figures, for programs. docs/report.md describes the keys."""

from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel

from snakelm import __version__
from snakelm.config import Precision
from snakelm.perf.mfu import FLOP_RULE, Peak, basis_problem, find_peak, utilisation
from snakelm.report.history import Throughput
from snakelm.report.results import Results
from snakelm.tracking.records import Generated, Trained


class ModelMetrics(BaseModel):
    family: str
    parameters: int | None
    flops_per_sample: int | None
    flop_rule: str = FLOP_RULE


class DeviceMetrics(BaseModel):
    name: str
    count: int
    precision: Precision
    peak_flops: float | None  # of one of the `count`
    peak_source: str | None
    peak_measured: bool | None


class TrainMetrics(BaseModel):
    steps: int
    final_loss: float | None
    val_loss: float | None
    unigram_val_loss: float | None
    layout: str | None = None
    global_batch_size: int | None = None
    timed_steps: int = 0
    p_whole: float | None = None
    p_train: float | None = None
    p_core: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    mfu_problem: str | None = "events/pretrain.jsonl holds no timed step."


class InferenceMetrics(BaseModel):
    prefill_ms: float
    decode_tokens_per_second: float | None
    device_name: str
    dtype: Precision
    tensor: int
    pipeline: int = 1
    quantize: str | None = None
    decode_bytes_per_second: float | None = None
    bandwidth_share: float | None = None
    bandwidth_basis: str | None = None


class Metrics(BaseModel):
    schema_version: int = 1
    run: str
    mode: Literal["measured"] = "measured"
    model: ModelMetrics
    device: DeviceMetrics | None
    train: TrainMetrics | None
    inference: InferenceMetrics | None
    step_seconds: dict[str, float]
    provenance: dict[str, Any]


def compute_metrics(results: Results) -> Metrics:
    trained = results.trained
    sizes = trained or results.architecture
    speed = results.history.throughput()
    peak = find_peak(speed.setup.hardware, results.profile) if speed else None
    return Metrics(
        run=results.name,
        model=ModelMetrics(
            family=results.run.model.family,
            parameters=sizes.parameters if sizes else None,
            flops_per_sample=sizes.flops_per_sample if sizes else None,
        ),
        device=_device(speed, peak) if speed else None,
        train=_train(trained, speed, peak, results.run.model.seq_length) if trained else None,
        inference=_inference(results.generated) if results.generated else None,
        step_seconds=results.step_seconds,
        provenance={
            **(trained.provenance if trained else {}),
            "reported_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "reported_by": f"snakelm {__version__}",
        },
    )


def _device(speed: Throughput, peak: Peak | None) -> DeviceMetrics:
    hardware = speed.setup.hardware
    return DeviceMetrics(
        name=hardware.device_name,
        count=hardware.ranks,
        precision=hardware.precision,
        peak_flops=peak.flops_per_rank if peak else None,
        peak_source=peak.source if peak else None,
        peak_measured=peak.measured if peak else None,
    )


def _train(
    trained: Trained, speed: Throughput | None, peak: Peak | None, seq_length: int
) -> TrainMetrics:
    outcome = trained.model_dump(include={"steps", "final_loss", "val_loss", "unigram_val_loss"})
    if speed is None:
        return TrainMetrics(**outcome)
    hardware = speed.setup.hardware
    mfu = (
        utilisation(trained.flops_per_sample, speed.p_core, hardware.ranks, peak) if peak else None
    )
    return TrainMetrics(
        **outcome,
        layout=speed.setup.layout,
        global_batch_size=speed.setup.global_batch_size,
        timed_steps=speed.timed_steps,
        p_whole=speed.p_whole,
        p_train=speed.p_train,
        p_core=speed.p_core,
        tokens_per_second=speed.p_core * seq_length,
        mfu=mfu,
        mfu_problem=basis_problem(hardware, mfu),
    )


def _inference(generated: Generated) -> InferenceMetrics:
    return InferenceMetrics(**generated.model_dump(include=set(InferenceMetrics.model_fields)))
