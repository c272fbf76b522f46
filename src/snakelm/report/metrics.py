"""metrics.json: a run's figures, for programs. docs/reference/results.md describes the keys."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from statistics import fmean, median
from typing import Any, TypeVar

from snakelm import __version__
from snakelm.checkpoint.trained import Trained
from snakelm.config.evaluate import TEST_SHARE
from snakelm.data.tokens.summary import CorpusSummary
from snakelm.evaluate.record import Evaluated
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.mfu import (
    PASSES_PER_MICRO_BATCH,
    Peak,
    basis_problem,
    find_peak,
    flop_rule,
    is_contradicted,
    utilisation,
)
from snakelm.infer.generated import Generated
from snakelm.report.answers import answer_questions
from snakelm.report.evidence import Evidence
from snakelm.report.experts import measure_experts
from snakelm.report.findings import find_all
from snakelm.report.history import History, Ranks, Throughput
from snakelm.report.results import Results
from snakelm.report.schema import (
    DataMetrics,
    DeviceMetrics,
    EvaluationMetrics,
    InferenceMetrics,
    MemoryMetrics,
    Metrics,
    ModelMetrics,
    NodeMetrics,
    ProbeMetrics,
    SlowestRank,
    StepParts,
    TrainMetrics,
    flatten,
)

N = TypeVar("N", int, float)

_OUTCOME = {"steps", "final_loss", "val_loss", "unigram_val_loss", "scores", "reached_target"}
_COUNTS = (
    "active_parameters",
    "flops_per_sample_causal",
    "flops_per_sample_6n",
    "tokens_per_sample",
)


def compute_metrics(results: Results) -> Metrics:
    trained, history = results.trained, results.history
    speed = history.throughput()
    peak = find_peak(speed.setup.hardware, results.profile) if speed else None
    model = _model(results)
    device = _device(speed, peak, results.profile) if speed else None
    train = _train(trained, history, model, speed, peak) if trained else None
    experts, evidence = measure_experts(history, results.run.train.warmup_steps), None
    if device and train:
        evidence = Evidence(results.run, history, model, device, train, experts)
    findings = find_all(evidence) if evidence else []
    return Metrics(
        run=results.name,
        twin_of=results.twin_of,
        model=model,
        device=device,
        train=train,
        inference=_inference(results.generated) if results.generated else None,
        experts=experts,
        data=_data(results.corpora) if results.corpora else None,
        evaluation=_evaluation(results.evaluated) if results.evaluated else None,
        findings=findings,
        answers=answer_questions(evidence, findings, results.sweep) if train else [],
        sweep=results.sweep,
        step_seconds=results.step_seconds,
        settings=_settings(results),
        step_ranges=list(results.step_ranges),
        provenance=results.provenance | reporter(),
    )


def _settings(results: Results) -> dict[str, Any]:
    run = results.run
    unused = {"inference", "evaluate", "sweep"}
    unused |= set() if run.trains else {"train", "parallel", "measure"}
    settings = flatten(run.model_dump(mode="json", exclude=unused))
    settings |= flatten(run.inference.model_dump(mode="json", exclude_unset=True), "inference.")
    settings |= flatten(run.evaluate.model_dump(mode="json", exclude_defaults=True), "evaluate.")
    return (results.step_ranges[-1].settings if results.step_ranges else {}) | settings


def reporter() -> dict[str, str]:
    return {
        "reported_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "reported_by": f"snakelm {__version__}",
    }


def _model(results: Results) -> ModelMetrics:
    sizes = results.trained or results.architecture
    config, history = results.run.model, results.history
    ranks = history.ranks.get(history.setup) if history.setup else None
    counts = {"tokens_per_sample": sum(config.lengths.values())}
    if sizes and not config.routed_experts:
        counts["active_parameters"] = sizes.parameters
    if ranks:
        counts |= {k: v for k, v in ranks.basis.items() if k in ModelMetrics.model_fields}
    elif results.architecture:
        counts |= {name: getattr(results.architecture, name) for name in _COUNTS}
    return ModelMetrics.model_validate(
        {
            "family": config.family,
            "parameters": sizes.parameters if sizes else None,
            "flops_per_sample": sizes.flops_per_sample if sizes else None,
            "flop_rule": flop_rule(bool(config.routed_experts)),
            **counts,
        }
    )


def _device(speed: Throughput, peak: Peak | None, profile: GemmProfile | None) -> DeviceMetrics:
    hardware, ceiling = speed.setup.hardware, None
    if profile and profile.device_name == hardware.device_name:
        ceiling = profile.ceiling_flops.get(hardware.precision)
    if ceiling and hardware.cpu_hosts:
        ceiling *= hardware.cpu_hosts / hardware.ranks
    return DeviceMetrics(
        name=hardware.device_name,
        count=hardware.ranks,
        precision=hardware.precision,
        peak_flops=peak.flops_per_rank if peak else None,
        peak_source=peak.source if peak else None,
        peak_measured=peak.measured if peak else None,
        ceiling_flops=ceiling,
        hosts=speed.setup.hosts,
    )


def _train(
    trained: Trained,
    history: History,
    model: ModelMetrics,
    speed: Throughput | None,
    peak: Peak | None,
) -> TrainMetrics:
    outcome = trained.model_dump(include=_OUTCOME)
    if speed is None:
        return TrainMetrics(**outcome)
    setup, hardware = speed.setup, speed.setup.hardware

    def share_of_peak(flops: int | None, rate: float = speed.p_core) -> float | None:
        return utilisation(flops, rate, hardware.ranks, peak) if flops and peak else None

    mfu = share_of_peak(model.flops_per_sample)
    parts, ranks = history.step_parts(), history.ranks.get(setup)
    probe, forward = None, history.probe_seconds.get(setup)
    step_seconds = setup.global_batch_size / speed.p_core
    if forward and not is_contradicted(forward, setup.micro_batches, step_seconds):
        rate = setup.micro_batch_size * setup.parallel.data / (PASSES_PER_MICRO_BATCH * forward)
        probe_mfu = share_of_peak(model.flops_per_sample, rate)
        probe = ProbeMetrics(forward_seconds=forward, samples_per_second=rate, mfu=probe_mfu)
    saving = history.per_step(history.checkpoint_seconds)
    return TrainMetrics(
        **outcome,
        layout=setup.layout,
        global_batch_size=setup.global_batch_size,
        micro_batch_size=setup.micro_batch_size,
        timed_steps=speed.timed_steps,
        e2e_time=history.e2e_time,
        p_whole=speed.p_whole,
        p_train=speed.p_train,
        p_core=speed.p_core,
        tokens_per_second=speed.p_core * (model.tokens_per_sample or 0),
        mfu=mfu,
        mfu_problem=basis_problem(hardware, mfu),
        hfu=share_of_peak(model.hardware_flops_per_sample),
        mfu_causal=share_of_peak(model.flops_per_sample_causal),
        mfu_6n=share_of_peak(model.flops_per_sample_6n),
        padding_share=fmean([s.padding_share for s in history.steps.values()]) if parts else None,
        step_seconds=setup.global_batch_size / speed.p_train + saving,
        step_spread=history.step_spread(),
        core_wait_share=history.core_wait_share(),
        step_parts=StepParts(**parts) if parts else None,
        rank_seconds=ranks.seconds() if ranks and ranks.busy else None,
        slowest_rank=_slowest_rank(ranks) if ranks else None,
        nodes=[NodeMetrics(host=h, **usage) for h, usage in ranks.nodes().items()] if ranks else [],
        probe=probe,
        memory=_memory(history, on_cpu=bool(hardware.cpu_hosts)),
        traces=history.traces,
    )


def _slowest_rank(ranks: Ranks) -> SlowestRank | None:
    if len(seconds := ranks.seconds()) < 2:
        return None
    rank = seconds.index(max(seconds))
    return SlowestRank(
        rank=rank, host=ranks.host(rank), seconds=seconds[rank], median_seconds=median(seconds)
    )


def _memory(history: History, on_cpu: bool) -> MemoryMetrics | None:
    if not (memory := history.memory()):
        return None
    share = memory.peak_bytes / memory.total_bytes
    return MemoryMetrics(basis="host" if on_cpu else "device", share=share, **memory._asdict())


def _inference(generated: Generated) -> InferenceMetrics:
    return InferenceMetrics(**generated.model_dump(include=set(InferenceMetrics.model_fields)))


def _evaluation(evaluated: Evaluated) -> EvaluationMetrics:
    last = [score for score in evaluated.scores if score.step == evaluated.steps[-1]]
    earlier = [score for score in evaluated.scores if score.step != evaluated.steps[-1]]
    losses = {score.name: score.value for score in last if score.metric == "loss"}
    return EvaluationMetrics(
        test_loss=losses.get(TEST_SHARE),
        scores=last,
        curve=[score.model_copy(update={"residuals": []}) for score in earlier],
        **evaluated.model_dump(exclude={"version", "steps", "scores"}),
    )


def _data(corpora: Sequence[CorpusSummary]) -> DataMetrics:
    tokens = sum(each.tokens for each in corpora)
    text_bytes = _total(
        each.bytes_per_token and each.bytes_per_token * each.tokens for each in corpora
    )
    return DataMetrics(
        documents=sum(each.documents for each in corpora),
        tokens=tokens,
        bytes_per_token=text_bytes / tokens if text_bytes else None,
        dropped_documents=_total(
            None if each.dropped is None else sum(each.dropped.values()) for each in corpora
        ),
        replaced_surrogates=_total(each.replaced_surrogates for each in corpora),
        epochs=max(each.epochs for each in corpora),
        corpora=list(corpora),
    )


def _total(figures: Iterable[N | None]) -> N | None:
    listed = list(figures)
    known = [figure for figure in listed if figure is not None]
    return sum(known) if len(known) == len(listed) else None
