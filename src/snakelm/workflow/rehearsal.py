"""Whether a run is rehearsed here, and what keeps a rehearsal and the real run apart."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from snakelm.config import RunFolder
from snakelm.config.paths import run_folder
from snakelm.config.points import sweep_points
from snakelm.config.site import SiteConfig
from snakelm.config.twin import has_measured_result, holds_rehearsal
from snakelm.core.console import say, warn
from snakelm.core.errors import MissingInput, UserError
from snakelm.data.store import check_local_inputs
from snakelm.plan.schema import Plan
from snakelm.plan.text import describe_plan
from snakelm.report.summary import summarise
from snakelm.steps.download_evaluation import check_task_files
from snakelm.steps.registry import find_step
from snakelm.steps.rehearsal import real_command, rehearsal_settings, shortfall
from snakelm.steps.settings import record_start, recorded_settings
from snakelm.workflow.runs import Runs, run_file
from snakelm.workflow.status import has_begun_for_real, status_of, submitted_jobs

# `elsewhere`: it cannot run on this machine, and the real run is too far along to be rehearsed.
Mode = Literal["real", "rehearsal", "elsewhere"]


class Rehearsals:
    """Decides once for each run, and tells the user. Under a cluster profile, all runs are real."""

    def __init__(self, runs: Runs, site: SiteConfig, on_cluster: bool, wanted: bool = True) -> None:
        self._runs, self._site, self._on_cluster = runs, site, on_cluster
        self._is_wanted = wanted and not on_cluster
        self._modes: dict[str, Mode] = {}
        self._notices: dict[str, str] = {}
        self._starting: set[str] = set()

    @property
    def folders(self) -> list[RunFolder]:
        """Of the runs that have been asked for and are rehearsed."""
        return [run_folder(name) for name, mode in self._modes.items() if mode == "rehearsal"]

    def mode(self, name: str) -> Mode:
        if name not in self._modes:
            self._modes[name] = self._decide(name)
        return self._modes[name]

    def _decide(self, name: str) -> Mode:
        if run_folder(name).twin_of:
            if self._on_cluster:
                raise UserError(f"{name} runs on this machine alone. Leave out --profile.")
            return "real"
        reason = shortfall(name, self._runs.described(name)) if self._is_wanted else None
        if reason is None:
            return "real"
        store, jobs = self._runs.store, submitted_jobs()
        command = real_command(run_folder(name), self._site)
        run = self._runs.described(name)
        if not has_begun_for_real(name, run, store, jobs):
            self._notices[name] = f"{reason} The real run is `{command}`."
            return "rehearsal"
        self._notices[name] = (
            f"{reason} Its real run has begun, so it is not rehearsed, and nothing is changed.\n"
            f"{status_of(name, store, jobs, run)}\nTo go on with it: {command}"
        )
        return "elsewhere"

    def refusal(self, name: str) -> UserError:
        """Of a job that would need the accelerators, or would touch the real run's results."""
        if self.mode(name) == "elsewhere":
            return UserError(self._notices[name])
        return UserError(
            f"{self._notices[name]} Here, {run_folder(name).metrics} rehearses it. "
            f"To run it on CPUs after all, set train.device to cpu in {run_file(name)}."
        )

    def can_report(self, name: str) -> bool:
        """False for a run that is elsewhere and has no result yet, which is said."""
        if self.mode(name) == "elsewhere" and not has_measured_result(run_folder(name)):
            self.announce(name)
            return False
        return True

    def report_step(self, name: str) -> str:
        return "rehearsal" if self.mode(name) == "rehearsal" else "report"

    def report_inputs(self, name: str) -> list[Path]:
        """Of a run that is not real here: its twin's report, or none if it is elsewhere."""
        folder, is_elsewhere = run_folder(name), self.mode(name) == "elsewhere"
        if is_elsewhere and not has_measured_result(folder):
            raise self.refusal(name)
        self.announce(name)
        return [] if is_elsewhere else [folder.twin.metrics]

    def announce(self, name: str) -> None:
        if self.mode(name) == "elsewhere":
            say(self._notices[name])
            return
        say(f"This is a rehearsal. {self._notices[name]}")
        run = self._runs.described(name)
        try:
            sweep_points(run)
            check_local_inputs(run)
            check_task_files(run)
        except MissingInput as error:
            warn(f"the real run will need more than the rehearsal does. {error}")
        except UserError as error:
            raise UserError(f"{run_file(name)}: {error}") from None
        else:
            self._runs.check_prompts(name, run)

    def is_due(self, name: str) -> bool:
        """Whether the metrics.json that is there is of another kind, or of other settings."""
        folder = run_folder(name)
        if self.mode(name) != "rehearsal":
            return self.mode(name) == "real" and holds_rehearsal(folder)
        settings = rehearsal_settings(name, self._runs.described(name), self._site)
        return recorded_settings(folder, "rehearsal") != settings

    def set_apart(
        self, steps: Collection[tuple[str, str]], swept: Collection[str]
    ) -> list[tuple[str, str]]:
        """`steps` without the reports of rehearsals.

        What needs the real run's devices is refused, such as the points of the runs in `swept`.
        """
        kept = []
        for step, name in steps:
            mode, real = self.mode(name), run_folder(name).twin_of
            if mode == "elsewhere" or (mode == "rehearsal" and find_step(step).has_devices):
                raise self.refusal(name)
            if real and self.mode(real.name) == "rehearsal":
                self._starting.add(real.name)
            if mode == "rehearsal" and step == "report":
                self._starting.add(name)
            else:
                kept.append((step, name))
        for name in swept:
            if self.mode(name) != "real":
                raise self.refusal(name)
        return kept

    def begin(self) -> None:
        """Those that `set_apart` found a step of."""
        for name in self._starting:
            try:
                self._runs.check_evaluation(name, self._runs.described(name))
            except UserError as error:
                warn(f"the real run could not be evaluated from here. {error}")
            self._runs.write_config(name, self._runs.described(name))
            record_start(run_folder(name), "rehearsal")

    def show(self) -> None:
        for folder in self.folders:
            if folder.plan.exists():
                print(f"\n{describe_plan(Plan.read(folder.plan))}", flush=True)
            if holds_rehearsal(folder):
                print(f"\n{summarise(folder)}\n", flush=True)
