"""A rehearsal's results: the plan of the full size, and what its small twin measured.

The verdicts are the same on the page, in the terminal and in MLflow.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import RunConfig, RunFolder, dump_run
from snakelm.config.paths import TWIN
from snakelm.config.site import load_site
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.hardware.mfu import Hardware, find_peak, flop_rule
from snakelm.plan.schema import Choice, Plan
from snakelm.report.html import render_sections
from snakelm.report.metrics import reporter
from snakelm.report.published import read_published
from snakelm.report.results import shareable
from snakelm.report.schema import DeviceMetrics, Metrics, ModelMetrics, RehearsalMetrics
from snakelm.report.wording import (
    Rows,
    duration,
    figure,
    loss,
    memory,
    parameters,
    percent,
    rounded,
)

SECTIONS = {
    "memory": "Memory",
    "time": "Time",
    "disk": "Disk",
    "assumptions": "Assumptions",
    "layouts": "Other layouts",
    "twin": "What the twin ran",
    "next": "The real run",
}
_MEASURED = ("model", "device", "train", "inference", "step_seconds")  # of the twin's metrics
_FIGURES = {
    "predicted.peak_bytes": "plan.peak_bytes_per_device",
    "predicted.disk_bytes": "plan.disk.peak_bytes",
    **{
        f"predicted.{key}": f"plan.training.{key}"
        for key in ("samples_per_second", "mfu", "step_seconds", "seconds_to_finish")
    },
    **{f"twin.{key}": f"rehearsal.train.{key}" for key in ("final_loss", "val_loss", "p_core")},
    "twin.prefill_ms": "rehearsal.inference.prefill_ms",
    "twin.decode_tokens_per_second": "rehearsal.inference.decode_tokens_per_second",
}
NOT_RUN = "This is a rehearsal: the full-size model has not run, and its figures are predictions."
_NOTABLE_SHARE = 0.05  # of a step, or as a gain


def rehearsal_metrics(
    run: RunConfig, folder: RunFolder, plan: Plan | None, **advice: Any
) -> Metrics:
    """Once the twin has its own report. `advice` has the first fields of RehearsalMetrics."""
    twin = Metrics.read(folder.twin.metrics)
    measured = {key: getattr(twin, key) for key in _MEASURED}
    return Metrics(
        run=folder.name,
        mode="rehearsal",
        model=_full_size(run, plan),
        device=_planned_device(plan) if plan else None,
        train=None,
        inference=None,
        plan=plan,
        rehearsal=RehearsalMetrics(**advice, twin=twin.run, twin_folder=TWIN, **measured),
        step_seconds={},
        provenance=reporter(),
    )


def rehearsal_figures(metrics: Metrics) -> dict[str, float]:
    """For MLflow, under names that no measured run's figure has."""
    row = metrics.row()
    figures = {name: row.get(column) for name, column in _FIGURES.items()}
    if metrics.plan and metrics.plan.training:
        figures |= {f"predicted.{part}_seconds": s for part, s in metrics.plan.training.step_parts}
    return {name: value for name, value in figures.items() if value is not None}


def _full_size(run: RunConfig, plan: Plan | None) -> ModelMetrics:
    counts = {
        "parameters": plan.parameters if plan else None,
        "flops_per_sample": plan.flops_per_sample if plan else None,
    }
    with suppress(UserError):  # its tokenizer may not be at hand
        sizes = architecture_of_run(run, DataStore(load_site().data_folder))
        names = (*counts, "flops_per_sample_causal", "flops_per_sample_6n", "tokens_per_sample")
        counts = {name: getattr(sizes, name) for name in (*names, "active_parameters")}
    rule = flop_rule(bool(run.model.routed_experts))
    return ModelMetrics.model_validate({"family": run.model.family, "flop_rule": rule, **counts})


def rehearsal_tags(metrics: Metrics) -> dict[str, Any]:
    assert metrics.rehearsal
    plan, rehearsal = metrics.plan, metrics.rehearsal
    note = f"{NOT_RUN} {rehearsal.reason} {fit_verdict(plan)}"
    tags: dict[str, Any] = {
        "mode": "rehearsal",
        "twin": rehearsal.twin,
        "real_command": rehearsal.command,
        "mlflow.note.content": note,
    }
    if plan:
        tags["predicted.fits"], tags["predicted.device"] = plan.fits, plan.device.name
        tags["predicted.layout"] = (plan.training or plan.inference).layout
    return tags


def _planned_device(plan: Plan) -> DeviceMetrics | None:
    if (training := plan.training) is None:
        return None
    peak = find_peak(Hardware(plan.device.name, training.precision, training.devices))
    return DeviceMetrics(
        name=plan.device.name,
        count=training.devices,
        precision=training.precision,
        peak_flops=training.peak_flops,
        peak_source=peak.source if peak else "as in the plan's assumptions",
        peak_measured=False if peak else None,
        hosts=training.nodes,
    )


def render_rehearsal(run: RunConfig, metrics: Metrics) -> str:
    assert metrics.rehearsal
    plan = metrics.plan
    values = {
        **dict(metrics),
        "shape": run.model,
        "not_run": NOT_RUN,
        "fit_verdict": fit_verdict(plan),
        "speed_verdict": plan and speed_verdict(plan),
        "waste_verdict": plan and waste_verdict(plan),
        "better_verdict": plan and better_verdict(plan, metrics.rehearsal.layouts),
        "published": [
            entry
            for entry in read_published()
            if entry.run == metrics.run and metrics.device and entry.devices == metrics.device.count
        ],
        "settings": dump_run(shareable(run)),
    }
    titles = SECTIONS if plan else {key: SECTIONS[key] for key in ("twin", "next")}
    return render_sections("rehearsal.html", "rehearsal", titles, values)


def rehearsal_rows(metrics: Metrics, places: Rows) -> Rows:
    """For the terminal. `places` say where the results are."""
    assert metrics.rehearsal
    plan, rehearsal = metrics.plan, metrics.rehearsal
    verdicts: list[str | None] = [
        f"{parameters(metrics.model, rounded)}." if metrics.model.parameters else None,
        fit_verdict(plan),
    ]
    if plan:
        besides = f", besides: {', '.join(plan.disk.unknown)}" if plan.disk.unknown else ""
        verdicts += [
            *plan.problems,
            speed_verdict(plan),
            waste_verdict(plan),
            better_verdict(plan, rehearsal.layouts),
            f"It needs {memory(plan.disk.peak_bytes)} of disk{besides}.",
        ]
    ran = [f"{parameters(rehearsal.model, rounded)}, which really ran here."]
    if train := rehearsal.train:
        final = loss(train.final_loss)
        ran.append(f"It trained {train.steps:,} steps at {train.layout}, to a loss of {final}.")
    if inference := rehearsal.inference:
        ran.append(f"It generated at TP {inference.tensor} x PP {inference.pipeline}.")
    return [
        *_labelled("Note", NOT_RUN, rehearsal.reason),
        *_labelled("Plan", *verdicts),
        *_labelled("Twin", *ran),
        *places,
        *_labelled("Here", rehearsal.advice_here, " ".join(rehearsal.settings_here or ())),
        *_labelled("Next", "For the real run, where its devices are:", rehearsal.command),
    ]


def _labelled(label: str, *lines: str | None) -> Rows:
    return [("" if index else label, line) for index, line in enumerate(filter(None, lines))]


def fit_verdict(plan: Plan | None) -> str:
    if plan is None:
        return "Without a known device there is no plan: `snakelm plan --device NAME` makes one."
    job = plan.training or plan.inference
    where, held = f"{job.devices} x {plan.device.name}", job.memory
    if not plan.fits:
        return f"It would not fit {where}."
    needed = memory(plan.peak_bytes_per_device)
    if held.usable_bytes is None:
        return f"It needs {needed} on the fullest of {where}, whose memory is not known."
    room = memory(held.usable_bytes + held.allowance_bytes)
    return f"It should fit {where}, with {needed} of {room} on the fullest."


def speed_verdict(plan: Plan) -> str:
    if (training := plan.training) is None:
        return "The speed of generating is not predicted."
    subject = "It should" if plan.fits else "If it fitted, it would"
    finish = ""
    if training.steps and training.seconds_to_finish:
        finish = f", and take {duration(training.seconds_to_finish)} for {training.steps:,} steps"
    return (
        f"{subject} train {figure(training.samples_per_second)} samples/s, an MFU of "
        f"{percent(training.mfu)}{finish}."
    )


def waste_verdict(plan: Plan) -> str | None:
    """What keeps the devices from computing, if that is worth saying."""
    if (training := plan.training) is None:
        return None
    bubble = training.step_parts.pipeline_idle / training.step_seconds
    talk = training.step_parts.communication / training.step_seconds
    words = {
        f"The pipeline bubble takes {percent(bubble)} of a step, with {training.micro_batches} "
        f"micro-batches on {len(training.stage_layers)} stages.": bubble,
        f"Communication takes {percent(talk)} of a step.": talk,
    }
    return " ".join(text for text, share in words.items() if share >= _NOTABLE_SHARE) or None


def better_verdict(plan: Plan, layouts: Sequence[Choice]) -> str | None:
    best = layouts[0] if layouts else None
    if best is None or (job := best.training or best.inference) is None:
        return None
    layout = job.layout
    if best.inference and best.inference.quantize:
        layout += f" with {best.inference.quantize} weights"
    if not plan.fits:
        return f"Other settings, at {layout}, should fit."
    if not (best.training and plan.training):
        return None
    gain = best.training.samples_per_second / plan.training.samples_per_second
    if gain < 1 + _NOTABLE_SHARE:
        return None
    return f"The best settings found, at {layout}, should be {figure(gain)} times as fast."
