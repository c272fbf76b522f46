"""Why a run is only rehearsed, and its report: the full size's plan, beside what the twin ran."""

import json
import re
from contextlib import suppress
from typing import Any

import psutil

from snakelm import __version__
from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import RunConfig, RunFolder
from snakelm.config.load import public_values, read_table
from snakelm.config.paths import run_folder
from snakelm.config.site import SiteConfig, load_site
from snakelm.core.errors import UserError
from snakelm.core.events import log_step
from snakelm.data.store import DataStore
from snakelm.hardware.accelerators import count_accelerators
from snakelm.hardware.table import find_device
from snakelm.plan.machine import cluster_machine, find_machine, local_accelerator
from snakelm.plan.planner import plan_run
from snakelm.plan.search import search
from snakelm.report.history import History
from snakelm.report.rehearsal import (
    rehearsal_figures,
    rehearsal_metrics,
    rehearsal_tags,
    render_rehearsal,
)
from snakelm.report.schema import Metrics
from snakelm.steps.registry import Step
from snakelm.steps.report import write_report
from snakelm.steps.settings import record_settings

_DCU = re.compile(r"(Z|K|BW)\d")  # Hygon's series, in the device table
_TRAINING_BYTES = 16  # for a parameter: its value, its gradient and two moments
_GENERATING_BYTES = {None: 2, "int8": 1, "int4": 0.5}
_LAYOUTS = 5
_SECTIONS = ("train", "parallel", "inference")


def shortfall(name: str, run: RunConfig) -> str | None:
    """Why this machine cannot take the run, as a sentence."""
    if run.train.device == "cpu":
        return None
    if not (run.needs_accelerators or run.train.device == "cuda" or _outgrows_the_host(run)):
        return None
    scoring = run.layout_of("evaluate").ranks if run.evaluates else 0
    needed, present = max(run.parallel.ranks, run.inference.ranks, scoring), count_accelerators()
    if present >= needed:
        return None
    devices = f"{needed} accelerators" if needed > 1 else "an accelerator"
    return f"{name} needs {devices}, and this machine has {present or 'none'}."


def _outgrows_the_host(run: RunConfig) -> bool:
    """Whatever its batch and layout."""
    try:
        parameters = architecture_of_run(run, DataStore(load_site().data_folder)).parameters
    except UserError:
        return False
    each = _TRAINING_BYTES if run.trains else _GENERATING_BYTES[run.inference.quantize]
    return parameters * each > psutil.virtual_memory().total + psutil.swap_memory().total


def real_command(folder: RunFolder, site: SiteConfig) -> str:
    device = site.nodes[site.device_class(folder.name)].device
    spec = find_device(device) if device else None
    profile = "slurm-gpu" if spec and not _DCU.match(spec.name) else "slurm-dcu"
    return f"snakemake --profile {profile} {folder.metrics}"


def rehearsal_settings(name: str, run: RunConfig, site: SiteConfig) -> dict[str, Any]:
    """All that a rehearsal's plan and advice follow from."""
    settings = {
        "run": public_values(run),
        "nodes": site.nodes[site.device_class(name)].model_dump(),
        "devices": read_table("devices.yaml"),
        "accelerators": count_accelerators(),
        "snakelm": __version__,
    }
    with suppress(UserError):
        machine = cluster_machine(run_folder(name), site)
        if timed := machine.with_earlier_runs(DataStore(site.data_folder)).step_times:
            settings["step_times"] = [each.started for each in timed]
    return json.loads(json.dumps(settings, default=str))


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    name, site = folder.name, load_site()
    reason, plan, layouts = shortfall(name, run) or "", None, []
    try:
        machine = cluster_machine(folder, site).with_earlier_runs(store)
        plan = plan_run(run, machine, store)
        layouts = search(run, machine, store=store, limit=_LAYOUTS).choices
        plan.write(folder.plan)
    except UserError as error:
        reason += f" There is no plan: {error}"
        folder.plan.unlink(missing_ok=True)
    settings, advice = fit_here(run, store)
    metrics = rehearsal_metrics(
        run,
        folder,
        plan,
        reason=reason,
        command=real_command(folder, site),
        settings_here=settings,
        advice_here=advice,
        layouts=layouts,
    )
    write_rehearsal(run, folder, metrics)
    record_settings(folder, "rehearsal", rehearsal_settings(name, run, site))


def write_rehearsal(run: RunConfig, folder: RunFolder, metrics: Metrics) -> None:
    params = {"parameters": metrics.model.parameters}
    with log_step(folder.events("rehearsal"), params, rehearsal_tags(metrics)) as log:
        write_report(folder, render_rehearsal(run, metrics), metrics, History())
        log.metrics |= rehearsal_figures(metrics)


def fit_here(run: RunConfig, store: DataStore) -> tuple[list[str] | None, str]:
    """Settings with which the run would fit the devices present, and a sentence on them."""
    present = count_accelerators()
    try:
        machine = local_accelerator() if present else find_machine("cpu")
        here = "this machine's " + (f"{present} x {machine.device.name}" if present else "CPU")
        changes: dict[str, dict] = {}
        if not present:
            changes = {"train": {"device": "cpu"}, "inference": {"dtype": "auto"}}
            changes["train"] |= {"precision": "fp32"} if run.trains else {}
        for devices in range(max(present, 1), 0, -1):  # a batch may not divide among them all
            for choice in search(run.replace(**changes), machine, devices, store, limit=1).choices:
                changes = {k: changes.get(k, {}) | choice.settings.get(k, {}) for k in _SECTIONS}
                changes["evaluate"] = {"data": 1, "tensor": None, "pipeline": None}  # as inference
                overrides = choice.model_copy(update={"settings": _new(run, changes)}).overrides
                return overrides, f"These settings would fit {here}."
    except UserError as error:
        return None, f"What would fit this machine is not known: {error}"
    return None, f"No settings would make it fit {here}."


def _new(run: RunConfig, changes: dict[str, dict]) -> dict[str, dict]:
    before = run.model_dump()
    return {
        section: {key: value for key, value in values.items() if before[section][key] != value}
        for section, values in changes.items()
    }


STEP = Step(run_step, place="host", outputs=[])  # the report's rule runs it, in the report's place
