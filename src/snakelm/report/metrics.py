"""metrics.json: a run's figures, for programs. docs/report.md describes the keys."""

from datetime import datetime, timezone

from snakelm import __version__
from snakelm.perf.mfu import Peak, basis_problem, find_peak, utilisation
from snakelm.report.history import Throughput
from snakelm.report.results import Results
from snakelm.report.schema import DeviceMetrics as DeviceMetrics
from snakelm.report.schema import InferenceMetrics as InferenceMetrics
from snakelm.report.schema import Metrics as Metrics
from snakelm.report.schema import ModelMetrics as ModelMetrics
from snakelm.report.schema import TrainMetrics as TrainMetrics
from snakelm.tracking.records import Generated, Trained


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
