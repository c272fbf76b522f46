"""Planning before anything is queued, and refusing what cannot fit its devices or its disk."""

from collections.abc import Collection
from contextlib import suppress
from typing import get_args

from snakelm.config import RunConfig
from snakelm.config.parallel import Axis
from snakelm.config.paths import run_folder
from snakelm.config.site import SITE_FILE, SiteConfig
from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.hardware.accelerators import count_accelerators
from snakelm.plan.machine import CPU, Machine, cluster_machine, find_machine, local_accelerator
from snakelm.plan.planner import plan_run
from snakelm.plan.schema import Plan
from snakelm.plan.search import search
from snakelm.plan.text import gib, gigabytes
from snakelm.train.job import EARLIER_SETTINGS, flat_settings, newest_manifest
from snakelm.workflow.runs import Runs, run_file
from snakelm.workflow.space import find_shortages

_OVERRIDE = "To try it anyway, add --config ignore_plan=true."
_MEMORY_KEYS = (
    *(f"parallel.{key}" for key in (*get_args(Axis), "zero", "sequence", "schedule")),
    *(
        f"train.{key}"
        for key in ("global_batch_size", "micro_batch_size", "recompute", "precision")
    ),
)
_MORE_DEVICES = (1, 2, 4)  # times as many, among which to look for a layout that fits


class Admission:
    """With `is_lenient`, what would be refused gives a warning."""

    def __init__(self, runs: Runs, site: SiteConfig, on_cluster: bool, is_lenient: bool) -> None:
        self._runs, self._site = runs, site
        self._on_cluster, self._is_lenient = on_cluster, is_lenient
        self._plans: dict[str, tuple[Machine, Plan] | None] = {}
        self._to_store: set[str] = set()

    def check(self, steps: Collection[tuple[str, str]], queued: Collection[str]) -> None:
        """`steps` are yet to start. The runs in `queued` have a job, which must be followed."""
        due: dict[str, set[str]] = {}
        for step, name in steps:
            if name not in queued and not run_folder(name).twin_of:
                due.setdefault(name, set()).add(step)
        for name, own in due.items():
            self.check_devices(name, own)
            if ("pretrain" if self._runs[name].trains else "inference") in own:
                self._to_store.add(name)
                if planned := self._plan(name):
                    say(_outline(name, planned[1]))
        writing = {name: (self._runs[name], own) for name, own in due.items()}
        for shortage in find_shortages(writing, self._runs.store, self._site):
            self._refuse(shortage)

    def store_plan(self, name: str) -> None:
        """That of a run whose main step is about to start. Any other keeps the one that it has."""
        if name in self._to_store:
            if planned := self._plan(name):
                planned[1].write(run_folder(name).plan)
            else:
                run_folder(name).plan.unlink(missing_ok=True)

    def check_devices(self, name: str, steps: Collection[str]) -> None:
        if not ({"pretrain", "inference"} & set(steps) and (planned := self._plan(name))):
            return
        run, (machine, plan) = self._runs[name], planned
        if not plan.fits and "pretrain" in steps and _has_trained_so(name, run):
            warn(f"{name} is predicted not to fit {plan.device.name}, but has trained like this.")
            return
        if "pretrain" in steps and plan.training and not plan.training.memory.fits:
            self._refuse_devices(name, plan, run, machine)
        is_planned_for = self._on_cluster or _on_cpu(run, run.inference.ranks) == machine.is_cpu
        if "inference" in steps and is_planned_for and not plan.inference.memory.fits:
            generating = run.model_dump(include={"model", "tokenizer", "inference"})
            alone = RunConfig.model_validate(generating | {"weights": "trained"})
            self._refuse_devices(name, plan, alone, machine)

    def _plan(self, name: str) -> tuple[Machine, Plan] | None:
        if name not in self._plans:
            try:
                machine = self._machine(name).with_earlier_runs(self._runs.store)
                self._plans[name] = (
                    machine,
                    plan_run(self._runs[name], machine, self._runs.store_of(name)),
                )
            except UserError as error:
                self._plans[name] = None
                warn(f"{name} has no plan, so whether it fits its devices is not known: {error}")
        return self._plans[name]

    def _machine(self, name: str) -> Machine:
        run = self._runs[name]
        if self._on_cluster:
            if run.train.device == CPU:
                raise UserError("it runs on the CPUs of other machines.")
            return cluster_machine(run_folder(name), self._site)
        ranks = run.parallel.ranks if run.trains else run.inference.ranks
        folder = run_folder(name)
        return find_machine(CPU, folder) if _on_cpu(run, ranks) else local_accelerator(folder)

    def _what_would_fit(self, run: RunConfig, machine: Machine) -> str:
        ranks = run.parallel.ranks if run.trains else run.inference.ranks
        counts = [ranks * times for times in _MORE_DEVICES]
        if not self._on_cluster:
            counts = [ranks, 1 if machine.is_cpu else count_accelerators()]
        for devices in dict.fromkeys(counts):
            with suppress(UserError):
                for choice in search(run, machine, devices, self._runs.store, limit=1).choices:
                    return f"On {devices} device(s), this would fit: {' '.join(choice.overrides)}."
        return f"No layout fits on up to {max(counts)} device(s). It needs more, or larger ones."

    def _refuse_devices(self, name: str, plan: Plan, part: RunConfig, machine: Machine) -> None:
        """`part` is the run, or its generation alone."""
        lines = [f"{name} is predicted not to fit {plan.device.name}.", *plan.problems]
        if self._on_cluster:
            key = f"nodes.{self._site.device_class(name)}.device"
            lines.append(f"If your devices are others, set {key} in {SITE_FILE}.")
        if not self._is_lenient:  # a search takes seconds
            lines.append(self._what_would_fit(part, machine))
        lines.append(f"`snakelm plan {run_file(name)} --device {plan.device.name}` says more.")
        self._refuse("\n".join(lines))

    def _refuse(self, message: str) -> None:
        if not self._is_lenient:
            raise UserError(f"{message}\n{_OVERRIDE}")
        warn(f"{message}\nGoing on, since ignore_plan is set.")


def _has_trained_so(name: str, run: RunConfig) -> bool:
    """A checkpoint from the same layout and batch outweighs a prediction."""
    manifest, now = newest_manifest(run_folder(name)), flat_settings(run)
    before = EARLIER_SETTINGS | manifest.state.settings if manifest and manifest.state else None
    return before is not None and all(before.get(key) == now.get(key) for key in _MEMORY_KEYS)


def _on_cpu(run: RunConfig, ranks: int) -> bool:
    """As the ranks will decide, on one machine."""
    return run.train.device == CPU or count_accelerators() < ranks


def _outline(name: str, plan: Plan) -> str:
    figures = [f"{gib(plan.peak_bytes_per_device)} on its fullest rank"]
    training, on_cpu = plan.training, plan.device.type == CPU
    timed = ", ".join(training.timed_runs) if training else ""
    if training and not training.is_guess:
        figures.append(f"{training.samples_per_second:,.2f} samples/s")
        figures += [] if on_cpu else [f"{training.mfu:.1%} MFU"]
    figures.append(f"{gigabytes(plan.disk.peak_bytes)} of disk")
    basis = f" Calibrated on {timed}." if timed else ""
    return f"Predicted for {name} on {plan.device.name}: {', '.join(figures)}.{basis}"
