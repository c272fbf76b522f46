"""Time limits for training whose steps have been measured. Slurm starts a short job sooner."""

from contextlib import suppress
from dataclasses import replace

from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.config import RunConfig
from snakelm.config.paths import run_folder
from snakelm.config.points import Point
from snakelm.config.site import SiteConfig
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.plan.machine import CPU, Machine, cluster_machine
from snakelm.plan.planner import plan_run
from snakelm.steps.resources import minutes_to_read_the_model

_LEAST_MEASURED = 0.75  # of a step
_ALLOWANCE = 2  # for data, validation and the plan's error. A run that needs more is requeued
_POINT_ALLOWANCE = 4  # since a point cannot resume
_POINT_START_MINUTES = 30


class Durations:
    """In minutes. None leaves a step's own limit. Snakemake asks once for each resource."""

    def __init__(self, store: DataStore, site: SiteConfig) -> None:
        self._store, self._site = store, site
        self._machines: dict[str, Machine] = {}
        self._seconds: dict[tuple[str, str], float | None] = {}

    def of_run(self, name: str, run: RunConfig) -> float | None:
        """Epochs follow from the corpus, and ROUGE may take longer than the training."""
        is_counted = run.data and not (run.train.epochs or run.data.pairs)
        if not (is_counted and (seconds := self._step(name, run))):
            return None
        left = run.train.steps - max(list_checkpoints(run_folder(name).checkpoints), default=0)
        around = minutes_to_read_the_model(run) + self._site.stop_margin_minutes
        return around + _ALLOWANCE * max(left, 0) * seconds / 60

    def of_point(self, name: str, point: Point) -> float | None:
        if not (seconds := self._step(name, point.run, point)):
            return None
        around = _POINT_START_MINUTES + self._site.stop_margin_minutes
        return around + _POINT_ALLOWANCE * point.run.train.steps * seconds / 60

    def _step(self, name: str, run: RunConfig, point: Point | None = None) -> float | None:
        if (key := (name, point.name if point else "")) not in self._seconds:
            self._seconds[key] = None
            with suppress(UserError):  # admission says why there is no plan
                self._seconds[key] = self._measured_step(name, run, point.shape if point else None)
        return self._seconds[key]

    def _measured_step(
        self, name: str, run: RunConfig, shape: tuple[int, int] | None
    ) -> float | None:
        if name not in self._machines:
            machine = cluster_machine(run_folder(name), self._site)
            self._machines[name] = machine.with_step_times(self._store)
        machine = self._machines[name]
        if run.train.device == CPU or not machine.step_times:
            return None
        if shape:
            device = machine.device.model_copy(update={"per_node": shape[1]})
            machine = replace(machine, device=device)
        plan = plan_run(run, machine, self._store).training
        return plan.step_seconds if plan and plan.measured_share >= _LEAST_MEASURED else None
