"""The report step: metrics.json, report.html and their Parquet files."""

from pathlib import Path
from typing import Any

from snakelm.config import RunConfig, RunFolder
from snakelm.config.points import sweep_table
from snakelm.core.console import say, warn
from snakelm.core.events import log_step
from snakelm.core.files import write_text
from snakelm.data.store import DataStore
from snakelm.report.comparison import refresh_comparison
from snakelm.report.history import History
from snakelm.report.metrics import compute_metrics
from snakelm.report.prediction import with_prediction
from snakelm.report.results import read_results
from snakelm.report.schema import Metrics
from snakelm.steps.registry import RUN, Job, Step
from snakelm.steps.settings import evaluation_settings, training_settings
from snakelm.tracking.forward import mirror_events
from snakelm.train.begun import store_of


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    from snakelm.report.page import render_page

    store = store_of(run, folder, store)
    with log_step(folder.events("report")) as log:
        mirror_events(folder, store.events(run))
        results = read_results(run, folder)
        metrics = with_prediction(compute_metrics(results), results, folder, store)
        write_report(folder, render_page(results, metrics), metrics, results.history)
        if metrics.train and metrics.train.mfu is not None:
            log.metrics["mfu"] = metrics.train.mfu
        if metrics.train and metrics.train.mfu_problem:
            warn(metrics.train.mfu_problem)
    say(f"wrote {folder.report} and {folder.metrics.name}", "result")


def write_report(folder: RunFolder, page: str, metrics: Metrics, history: History) -> None:
    from snakelm.report.parquet import write_metrics, write_steps

    write_text(folder.report, page)
    write_metrics(folder.metrics_table, [metrics.row()])
    write_steps(folder.steps_table, history)
    # The last of the run's own, because this file is what says that it is complete.
    write_text(folder.metrics, metrics.model_dump_json(indent=2) + "\n")
    refresh_comparison(folder)


def _inputs(job: Job) -> list[Path]:
    folder = job.folder
    trained = [folder.trained] if job.run.trains else []
    swept = [sweep_table(folder)] if job.run.sweep else []
    scored = [folder.evaluation] if job.run.evaluates else []
    scored += [folder.task_scores] if job.run.evaluate.tasks else []
    return [*trained, folder.gemm_profile, folder.generation, *scored, *swept]


def _settings(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """Else, after a failed continuation, the old report would pass for up to date."""
    sweep = run.sweep and run.sweep.model_dump()
    later = run.inference.model_dump() | {"sweep": sweep} | evaluation_settings(run)
    return training_settings(run, folder) | later


STEP = Step(
    run_step,
    place="host",
    outputs=[RUN.metrics, RUN.report, RUN.metrics_table, RUN.steps_table],
    inputs=_inputs,
    settings=_settings,
)
