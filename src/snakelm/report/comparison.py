"""results/report.html and results/metrics.parquet: the runs beside each other and published ones.

They only read the metrics.json files that are there, so asking for them starts no run.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from snakelm import __version__
from snakelm.config.load import read_table
from snakelm.config.paths import ResultsFolder, RunFolder
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.core.files import write_text
from snakelm.report.html import render
from snakelm.report.published import read_published
from snakelm.report.schema import Metrics, Row
from snakelm.report.scores import compare_scores


@dataclass(frozen=True)
class _Sources:
    """All that the comparison follows from."""

    metrics: dict[str, bytes]  # by the name of the run's folder
    digest: str


def is_current(folder: ResultsFolder) -> bool:
    """By content, since times would miss a run that was deleted, or copied in."""
    with suppress(FileNotFoundError):
        page = folder.report.read_bytes()
        return folder.metrics_table.exists() and _read_sources(folder).digest.encode() in page
    return False


def write_comparison(folder: ResultsFolder) -> None:
    """Runs may end together. Whoever writes last looks again, and so leaves none of them out."""
    written = None
    while (sources := _read_sources(folder)) != written:
        _write(folder, sources)
        written = sources


def refresh_comparison(run: RunFolder) -> None:
    """Trouble with the comparison must not cost a run its own report."""
    if results := run.results:
        try:
            write_comparison(results)
        except (UserError, OSError) as error:
            warn(f"{results.report} is not up to date: {error}")


def _read_sources(folder: ResultsFolder) -> _Sources:
    metrics = {}
    for run in folder.reported_runs():
        try:
            metrics[run.name] = run.metrics.read_bytes()
        except FileNotFoundError:  # its report is being made again
            continue
        except OSError:
            metrics[run.name] = b""
    tables = [read_table(name) for name in ("published.yaml", "devices.yaml")]
    content = json.dumps([__version__, tables, metrics], default=str)
    return _Sources(metrics, hashlib.sha256(content.encode()).hexdigest())


def _write(folder: ResultsFolder, sources: _Sources) -> None:
    # Snakemake only asks `is_current`, which needs neither matplotlib nor pyarrow.
    from snakelm.report.differences import differing_settings, loss_overlay
    from snakelm.report.parquet import write_metrics

    runs, unreadable = [], []
    for name, content in sources.metrics.items():
        try:
            runs.append(Metrics.model_validate_json(content).model_copy(update={"run": name}))
        except ValidationError:
            unreadable.append(name)
    published = read_published()
    ours, theirs = [run.row() for run in runs], [entry.row() for entry in published]
    write_metrics(folder.metrics_table, ours + theirs)
    measured = [each for each in runs if each.mode == "measured"]
    page = render(
        "comparison.html",
        runs=measured,
        overlay=loss_overlay(folder, measured),
        scores=compare_scores(measured),
        differences=differing_settings(measured),
        rehearsals=[each for each in runs if each.mode == "rehearsal"],
        theirs=theirs,
        citations=[entry.citation() for entry in published],
        groups=_by_model(ours + theirs),
        unreadable=unreadable,
        digest=sources.digest,
    )
    write_text(folder.report, page)


def _by_model(rows: list[Row]) -> list[list[Row]]:
    """The rows that trained. Sizes are rounded, since frameworks pad a vocabulary differently."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        if "train.p_train" in row or "train.p_core" in row:
            sizes = (f"{row[f'model.{key}']:.3g}" for key in ("parameters", "flops_per_sample"))
            groups.setdefault((row["model.family"], *sizes), []).append(row)
    return list(groups.values())
