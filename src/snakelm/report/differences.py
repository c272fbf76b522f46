"""How runs differ: in their loss curves, and in their settings."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from snakelm.checkpoint.trained import describe_changes
from snakelm.config.paths import ResultsFolder, RunFolder
from snakelm.report.charts import MOST_CURVES, overlay_chart
from snakelm.report.schema import Metrics

_CURVES = {"loss": "training loss", "val_loss": "validation loss"}
_STARTING_WEIGHTS = ("weights_commit", "weights_sha256")  # one name may stand for several


class Overlay(NamedTuple):
    charts: list[str]
    left_out: list[str]


def loss_overlay(folder: ResultsFolder, runs: Sequence[Metrics]) -> Overlay:
    """Of the runs that were reported last, since more curves could not be told apart."""
    trained = [each for each in runs if each.train]
    tables: dict[str, dict[str, list[Any]]] = {}
    for each in sorted(
        trained, key=lambda run: run.provenance.get("reported_at", ""), reverse=True
    ):
        with suppress(OSError, pa.ArrowException):
            if len(tables) < MOST_CURVES:
                path = RunFolder(folder.root / each.run).steps_table
                tables[each.run] = pq.read_table(path, columns=["step", *_CURVES]).to_pydict()
    charts = []
    for column, label in _CURVES.items():
        curves = {name: _curve(tables[name], column) for name in sorted(tables)}
        if any(curves.values()):
            charts.append(overlay_chart(label, curves))
    return Overlay(charts, [each.run for each in trained if each.run not in tables])


def _curve(table: dict[str, list[Any]], column: str) -> dict[int, float]:
    points = zip(table["step"], table[column], strict=True)
    return {step: value for step, value in points if value is not None}


def differing_settings(runs: Sequence[Metrics]) -> dict[str, dict[str, str]]:
    """By key and then by run. A run without a section, such as `train`, has no say in its keys."""
    described = {each.run: _described(each) for each in runs if each.settings}
    sections = {name: set(map(_section, settings)) for name, settings in described.items()}
    rows = {}
    for key in sorted({key for settings in described.values() for key in settings}):
        row = {
            name: settings.get(key, "unset")
            for name, settings in described.items()
            if _section(key) in sections[name] or _section(key) in ("inference", "evaluate")
        }
        if len(set(row.values())) > 1:
            rows[key] = row
    return rows


def _described(run: Metrics) -> dict[str, str]:
    weights = {key: run.provenance[key][:12] for key in _STARTING_WEIGHTS if key in run.provenance}
    last = {key: str(value) for key, value in run.settings.items()}
    return last | weights | describe_changes(run.step_ranges)


def _section(key: str) -> str:
    return key.partition(".")[0]
