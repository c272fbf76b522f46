"""The few lines that end a run in the terminal."""

import json

from pydantic import ValidationError

from snakelm.config import RunFolder
from snakelm.config.project import load_project
from snakelm.errors import UserError
from snakelm.report import wording
from snakelm.report.schema import Metrics
from snakelm.tracking.address import (
    hide_passwords,
    is_server,
    peek_experiment_id,
    resolve_uri,
    ui_address,
)
from snakelm.tracking.records import Generated

_BASIS_FINDINGS = ("wrong_peak", "no_peak")  # which repeat `train.mfu_problem`, if there is one


def summarise(folder: RunFolder) -> str:
    metrics = _read_metrics(folder)
    rows = []
    if train := metrics.train:
        rows.append(("Loss", f"{wording.loss(train.final_loss)} after {train.steps:,} steps."))
        rows.append(("", wording.learning_verdict(train)))
        if scores := wording.scores_verdict(train):
            rows.append(("Scores", scores))
    if folder.generation.exists():
        samples = Generated.read(folder.generation).samples
        rows += [("Sample", _one_line(s.text)) for s in samples[:1]]
    rows += zip(("MFU", "", "", ""), _mfu_lines(metrics), strict=False)
    said = _BASIS_FINDINGS if train and train.mfu_problem else ()
    for finding in metrics.findings:
        if finding.kind not in said:
            rows += [(finding.severity.title(), finding.title), ("", finding.remedy)]
    rows.append(("Report", str(folder.report)))
    if folder.results and folder.results.report.exists():
        rows.append(("", f"{folder.results.report} compares it with other runs"))
    rows.append(("MLflow", _where_mlflow_is()))
    return "\n".join([f"Run {metrics.run}", *(f"  {label:8}{text}" for label, text in rows)])


def _read_metrics(folder: RunFolder) -> Metrics:
    try:
        return Metrics.model_validate_json(folder.metrics.read_bytes())
    except (OSError, ValidationError):
        raise UserError(f"cannot read {folder.metrics}. Run the report step again.") from None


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
    tracking = load_project().tracking
    uri = resolve_uri(tracking.uri)
    if is_server(uri):
        return hide_passwords(uri)
    address = ui_address(peek_experiment_id(uri, tracking.experiment))
    return f"`snakelm ui` opens the MLflow UI at {address}"
