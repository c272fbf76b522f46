"""The few lines that end a run in the terminal."""

import json
import shutil
import sys
from itertools import chain, repeat

from snakelm.config import RunFolder
from snakelm.config.evaluate import TEST_SHARE
from snakelm.config.project import load_project
from snakelm.config.tracking import is_server, resolve_uri
from snakelm.core.console import hanging
from snakelm.core.redaction import redact_addresses
from snakelm.infer.generated import Generated
from snakelm.report import wording
from snakelm.report.rehearsal import rehearsal_rows
from snakelm.report.schema import EvaluationMetrics, Metrics
from snakelm.report.scores import headlines
from snakelm.report.wording import Rows

_SCORED = 5  # texts and tasks that get a line
_REMEDIES = 2  # for the gravest findings. The others are only named
_BASIS_FINDINGS = ("wrong_peak", "no_peak")  # which repeat `train.mfu_problem`, if there is one


def summarise(folder: RunFolder) -> str:
    metrics = Metrics.read(folder.metrics)
    if metrics.rehearsal:
        title, rows = f"Rehearsal of {metrics.run}", rehearsal_rows(metrics, _places(folder))
    else:
        title = f"Twin of {metrics.twin_of}" if metrics.twin_of else f"Run {metrics.run}"
        rows = _measured_rows(metrics, folder)
    return "\n".join([title, *(_row(label, text) for label, text in rows)])


def _row(label: str, text: str) -> str:
    start = f"  {label:8}"
    if not sys.stdout.isatty():
        return start + text
    return hanging(start, text, max(40, shutil.get_terminal_size().columns - len(start)))


def _measured_rows(metrics: Metrics, folder: RunFolder) -> Rows:
    rows = []
    if train := metrics.train:
        rows.append(("Loss", f"{wording.loss(train.final_loss)} after {train.steps:,} steps."))
        verdicts = wording.learning_verdict(train), wording.held_out_verdict(metrics.evaluation)
        rows.append(("", " ".join(filter(None, verdicts))))
        if scores := wording.scores_verdict(train):
            rows.append(("Scores", scores))
    if metrics.evaluation:
        rows += zip(chain(["Scores"], repeat("")), _score_lines(metrics.evaluation), strict=False)
    if folder.generation.exists():
        samples = Generated.read(folder.generation).samples
        rows += [("Sample", _one_line(s.text)) for s in samples[:1]]
    rows += zip(("MFU", "", "", ""), _mfu_lines(metrics), strict=False)
    rows += _prediction_rows(metrics)
    said = _BASIS_FINDINGS if train and train.mfu_problem else ()
    findings = [finding for finding in metrics.findings if finding.kind not in said]
    for finding in findings[:_REMEDIES]:
        rows += [(finding.severity.title(), finding.title), ("", finding.remedy)]
    if others := [finding.title for finding in findings[_REMEDIES:]]:
        rows.append(("Also", f"{'. '.join(others)}. The report has the remedies."))
    return rows + _places(folder)


def _score_lines(evaluation: EvaluationMetrics) -> list[str]:
    lines, subjects = [], headlines(s for s in evaluation.scores if s.name != TEST_SHARE)
    for first in subjects[:_SCORED]:
        own = [s for s in evaluation.scores if (s.kind, s.name) == (first.kind, first.name)]
        shown = (s for s in own if s.kind == "task" or s.metric != "perplexity")
        figures = (f"{wording.metric_name(s.metric)} {wording.with_error(s)}" for s in shown)
        lines.append(f"{first.name}: {', '.join(figures)}.")
    if more := subjects[_SCORED:]:
        lines.append(f"The report has {len(more):,} more.")
    return lines + evaluation.notes


def _prediction_rows(metrics: Metrics) -> Rows:
    prediction = metrics.prediction
    if not (prediction and (rate := prediction.figures.get("samples_per_second"))):
        return []
    words = (
        f"{wording.figure(rate.predicted)} samples/s predicted {prediction.made}, and "
        f"{wording.figure(rate.measured)} measured."
    )
    return [("Plan", words)]


def _places(folder: RunFolder) -> Rows:
    rows = [("Report", str(folder.report))]
    if folder.results and folder.results.report.exists():
        rows.append(("", f"{folder.results.report} compares it with other runs"))
    return [*rows, ("MLflow", _where_mlflow_is())]


def _mfu_lines(metrics: Metrics) -> list[str]:
    lines = []
    if metrics.device and (arithmetic := wording.mfu_sum(metrics)):
        lines.append(f"{arithmetic} on {metrics.device.name}")
        lines.append(f"Peak {metrics.device.peak_source}.")
        lines.append(f"Counting {metrics.model.flop_rule}.")
    if metrics.train and metrics.train.mfu_problem:
        lines.append(metrics.train.mfu_problem)
    return lines


def _one_line(text: str) -> str:
    """Quoted, with line breaks and terminal codes escaped: a model may write anything."""
    return json.dumps(text, ensure_ascii=False)


def _where_mlflow_is() -> str:
    uri = resolve_uri(load_project().tracking.uri)
    return (
        redact_addresses(uri) if is_server(uri) else "`snakelm ui` prints a link to the MLflow UI"
    )
