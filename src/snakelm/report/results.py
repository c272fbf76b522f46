"""Everything that a run's steps left for the report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.trained import StepRange, Trained
from snakelm.config import RunConfig, RunFolder
from snakelm.config.addresses import map_addresses
from snakelm.config.load import WITH_SOURCES
from snakelm.config.paths import ALL_STEPS, OWN_STEPS
from snakelm.core.errors import UserError
from snakelm.core.events import StepOutline, read_events
from snakelm.data.sources.source import without_secrets
from snakelm.data.tokens.summary import CorpusSummary, DataSummary
from snakelm.evaluate.record import Evaluated, TaskScores
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.infer.generated import Generated
from snakelm.models import Architecture, architecture_of
from snakelm.report.history import History, read_history
from snakelm.report.schema import Metrics
from snakelm.report.sweep import SweepMetrics, read_sweep
from snakelm.train.used_config import ranges_of, used_config


@dataclass(frozen=True)
class Results:
    """A record is None if its step has not run."""

    name: str
    run: RunConfig  # as its steps used it
    architecture: Architecture | None  # of a run that only generates
    history: History
    trained: Trained | None
    profile: GemmProfile | None
    generated: Generated | None
    step_seconds: dict[str, float]
    sweep: SweepMetrics | None = None
    twin_of: str | None = None
    corpora: Sequence[CorpusSummary] = ()
    step_ranges: Sequence[StepRange] = ()
    provenance: dict[str, Any] = field(default_factory=dict)
    evaluated: Evaluated | None = None  # with the scores of its tasks


def shareable(run: RunConfig) -> RunConfig:
    """Without the secrets in its addresses, since reports get passed around."""
    sections = run.model_dump(include=set(WITH_SOURCES)).items()
    public = run.replace(**{k: map_addresses(v, without_secrets) for k, v in sections if v})
    # `replace` sets all of `inference`
    return run.model_copy(update={key: getattr(public, key) for key in WITH_SOURCES})


def read_results(run: RunConfig, folder: RunFolder) -> Results:
    summary, sweep = DataSummary.of(folder), read_sweep(folder, shareable(run))
    trained = Trained.read_if_there(folder.trained)
    ranges = ranges_of(folder) if run.trains else []
    run = shareable(used_config(folder, run, (), ranges))
    return Results(
        name=folder.name,
        run=run,
        architecture=None
        if run.trains
        else architecture_of(find_model(folder.model).read_config()),
        history=read_history(folder.events("pretrain")),
        trained=trained,
        profile=GemmProfile.read_if_there(folder.gemm_profile),
        generated=Generated.read_if_there(folder.generation),
        step_seconds=_step_seconds(folder),
        sweep=sweep,
        twin_of=folder.twin_of.name if folder.twin_of else None,
        corpora=summary.corpora if summary else (),
        step_ranges=ranges,
        provenance=trained.provenance if trained else _converted_from(folder),
        evaluated=_evaluated(run, folder, trained),
    )


def _evaluated(run: RunConfig, folder: RunFolder, trained: Trained | None) -> Evaluated | None:
    """What the run lists no more, or `snakelm train` has gone beyond, is left out."""
    record = Evaluated.read_if_there(folder.evaluation) if run.evaluates else None
    if record is None or record.steps[-1] != (trained.steps if trained else None):
        return None
    if run.evaluate.tasks and (tasks := TaskScores.read_if_there(folder.task_scores)):
        record.scores += [score for score in tasks.scores if score.step in record.steps]
    return record


def _converted_from(folder: RunFolder) -> dict[str, Any]:
    ends = [event for event in read_events(folder.events("convert")) if event["event"] == "end"]
    return ends[-1].get("tags", {}) if ends else {}


def has_current_report(folder: RunFolder) -> bool:
    """Whether no step has run since. By their durations, since clocks and file times may be off."""
    with suppress(UserError):
        reported = Metrics.read(folder.metrics).step_seconds
        own = {k: v for k, v in _step_seconds(folder).items() if k in OWN_STEPS}
        return own.items() <= reported.items()
    return False


def _step_seconds(folder: RunFolder) -> dict[str, float]:
    seconds = {}
    for step in ALL_STEPS[: ALL_STEPS.index("report")]:
        outline = StepOutline(folder.events(step))
        outline.refresh()
        # Training builds on its earlier attempts. Every other step starts afresh.
        if attempts := outline.attempts if step == "pretrain" else outline.attempts[-1:]:
            seconds[step] = sum(attempt.seconds for attempt in attempts)
    return seconds
