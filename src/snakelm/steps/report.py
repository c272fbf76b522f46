"""The report step: metrics.json and report.html."""

from snakelm.config import RunConfig, RunFolder
from snakelm.console import warn
from snakelm.data.store import DataStore
from snakelm.files import write_text
from snakelm.report.metrics import compute_metrics
from snakelm.report.page import render_page
from snakelm.report.results import read_results
from snakelm.tracking.events import log_step
from snakelm.tracking.mirror import mirror_events


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    with log_step(folder.events("report")) as log:
        mirror_events(folder, store.events(run))
        results = read_results(run, folder)
        metrics = compute_metrics(results)
        write_text(folder.report, render_page(results, metrics))
        # Last, because this file is what says that the run is complete.
        write_text(folder.metrics, metrics.model_dump_json(indent=2) + "\n")
        if metrics.train and metrics.train.mfu is not None:
            log.metrics["mfu"] = metrics.train.mfu
        if metrics.train and metrics.train.mfu_problem:
            warn(metrics.train.mfu_problem)
