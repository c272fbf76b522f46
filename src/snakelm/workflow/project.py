"""The working folder as one Snakemake process sees it, and the work around the jobs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakelm.config import load_run
from snakelm.config.paths import run_folder
from snakelm.config.project import load_project
from snakelm.config.site import freeze_site, load_site
from snakelm.config.twin import has_measured_result
from snakelm.core.console import say, speak_utf8, warn
from snakelm.core.errors import MissingInput, UserError
from snakelm.data.store import DataStore
from snakelm.report.results import has_current_report
from snakelm.report.summary import summarise
from snakelm.steps.registry import Step, find_step
from snakelm.steps.settings import CORPUS, record_settings, record_start, settings_of
from snakelm.tracking.forward import Forwarder
from snakelm.workflow.admission import Admission
from snakelm.workflow.folder import warn_of_outdated_copies
from snakelm.workflow.presence import Presence
from snakelm.workflow.refusals import check_executor_plugin, check_no_braces, name_who_holds_locks
from snakelm.workflow.rehearsal import Rehearsals
from snakelm.workflow.runs import Runs, link_results, run_file
from snakelm.workflow.runtime import Runtime
from snakelm.workflow.slurm.adoption import follow_jobs
from snakelm.workflow.slurm.commands import LiveJob, list_nodes, live_jobs
from snakelm.workflow.slurm.preflight import check_request
from snakelm.workflow.slurm.request import Request, request_for
from snakelm.workflow.status import jobs_of, submitted_jobs
from snakelm.workflow.sweeps import Sweeps

_EVALUATING = ("download_evaluation", "evaluate", "score_tasks")
# The sections that may change while a job of another step waits.
_USED_BY = {"inference": ("gemm_profile", "inference", "evaluate"), "evaluate": _EVALUATING}


class Project:
    """`is_main` is false where Snakemake reads the workflow again, inside a job."""

    def __init__(
        self, config: Mapping[str, Any], is_main: bool, config_files: Sequence[Path] = ()
    ) -> None:
        speak_utf8()
        self.config = load_project(config, config_files)
        self.site, self.is_main = load_site(), is_main
        self.store, self.runtime = DataStore(self.site.data_folder), Runtime(self.site)
        self.runs = Runs(self.store, resolved=not is_main)
        on_cluster = self.config.cluster is not None
        self.rehearsals = Rehearsals(self.runs, self.site, on_cluster, self.config.rehearse)
        self.sweeps = Sweeps(self.runs, self.site, self.config.cluster)
        self.admission = Admission(self.runs, self.site, on_cluster, self.config.ignore_plan)
        self._forwarder: Forwarder | None = None
        self._listed: list[str] | None = None
        self._earlier_jobs: dict[str, LiveJob] = {}
        if is_main:
            check_no_braces(self.store.root, "Choose another as folders.data in config/site.yaml")
            name_who_holds_locks()
            warn_of_outdated_copies(Path())
            link_results(self.site)
            self._presence = Presence()
        if is_main and on_cluster:
            with suppress(UserError):  # a dry run needs no Slurm, and `start` asks again
                self._earlier_jobs = submitted_jobs()

    @property
    def place(self) -> str:
        """Where the steps run that this process starts."""
        if self.config.cluster is None:
            return "workstation"
        return "submit-host" if self.is_main else "job"

    def listed_runs(self) -> list[str]:
        """What `all` builds."""
        if self._listed is None:
            asked = self.config.recipes if self.config.runs is None else self.config.runs
            self._listed = list(filter(self._can_run, asked))
            if asked and not self._listed:
                raise UserError(
                    "every run is left out, for the reasons above. Nothing was started."
                )
        return self._listed

    def _can_run(self, name: str) -> bool:
        """A recipe that cannot run holds up no other. A run that is asked for by name does."""
        try:
            if self.rehearsals.mode(name) != "real":
                return self.rehearsals.can_report(name)
            self.runs[name]
        except MissingInput as error:
            if self.config.runs is not None:
                raise
            warn(f"{name} is left out until its files are there. {error}")
            return False
        try:
            if self.config.runs is None and self.config.cluster:
                self._check_placeable(name)
        except UserError as error:
            warn(f"{name} is left out. {error}")
            return False
        return True

    def _check_placeable(self, name: str) -> None:
        run, folder = self.runs[name], run_folder(name)
        if list_nodes() and any(jobs_of(name, run, self.store, live_jobs())):
            return
        made = {"pretrain": folder.trained} if run.trains else {}
        made["inference"] = folder.generation
        made |= {"evaluate": folder.metrics} if run.evaluates else {}
        due = [step for step, path in made.items() if not path.exists()]
        for step in due:
            request = self.request(step, name)
            if list_nodes():  # a dry run works without Slurm
                check_request(request, f"{step} of {name}")
        self.admission.check_devices(name, due)

    def request(self, step: str, name: str) -> Request:
        assert self.config.cluster is not None
        return request_for(step, name, self.runs[name], self.site, self.config.cluster.gres)

    def prerequisites(self, step: Step, name: str, output: Path) -> list[Path]:
        """The missing image, check-up or evaluation data that a step waits for.

        They are no inputs of a finished step, which a new image would otherwise put out of date.
        """
        if output.exists() or not self.is_main:
            return []
        is_submitted = self.place == "submit-host" and step.is_submitted
        needed = self.runtime.prerequisites() if is_submitted or self.place == "workstation" else []
        if is_submitted and step.name == "pretrain" and self._is_large(name):
            needed = [*needed, run_folder(name).doctor]
        if step.name == "pretrain" and self.runs[name].evaluate.lists_anything:
            # What cannot be fetched is to show before the hours of training.
            needed = [*needed, self.store.evaluation(self.runs[name])]
        return [path for path in needed if not path.exists()]

    def _is_large(self, name: str) -> bool:
        return self.request("pretrain", name).nodes >= self.site.doctor_from_nodes

    def start(
        self,
        steps: Collection[tuple[str, str]],
        outputs: Collection[str],
        points: Collection[tuple[str, str]] = (),
    ) -> None:
        """Check and prepare for `steps`, each with its run's name. The jobs will make `outputs`.

        `points` are the jobs of sweeps, each as its run's name and its own.
        """
        if self.config.cluster:
            check_executor_plugin()
        steps = self.rehearsals.set_apart(steps, dict(points))
        self.runtime.check(on_cluster=self.config.cluster is not None)
        for step, name in steps:
            if step == "convert" and ("pretrain", name) not in steps:
                self.runs.check_exportable(name)
            if step == "inference":
                self.runs.check_prompts(name)
        for name in {name for step, name in steps if step in _EVALUATING}:
            self.runs.check_evaluation(name)
        for name in {name for step, name in steps if step == "pretrain"} | dict(points).keys():
            self.runs.check_token_files(name)
            if ("pretrain", name) in steps:
                self.runs.check_training(name)
        names = {name for _, name in steps} | {name for name, _ in points}
        live = self._live_steps(names)
        for name, point in points:
            self.sweeps.check(name, point)
        if self.config.cluster:
            submitted = [job for job in steps if find_step(job[0]).is_submitted and job not in live]
            for request, (step, name) in {self.request(*job): job for job in submitted}.items():
                check_request(request, f"{step} of {name}")
        self.admission.check([job for job in steps if job not in live], {name for _, name in live})
        if self.config.cluster:
            freeze_site(self.site)
        self.runtime.cache.freeze_container_files()
        if not any(str(path) in outputs for path in self.runtime.prerequisites()):
            self.runtime.prepare()  # for a finished step that runs again
        self.rehearsals.begin()
        self._prepare_folders(names)
        self.sweeps.begin(points, steps)
        self._start_forwarder()
        self._presence.mark_started()

    def _prepare_folders(self, names: set[str]) -> None:
        for name in names:
            self.runs.write_config(name)
            self.admission.store_plan(name)
            record_start(run_folder(name), "cluster" if self.config.cluster else "workstation")
            folder = run_folder(name)
            record_settings(folder, CORPUS, settings_of(folder, CORPUS, self.runs[name]))

    def _start_forwarder(self) -> None:
        shared = {
            run_folder(name): self.runs.store_of(name).events(run)
            for name, run in self.runs.asked_for.items()
        }
        shared |= {folder: {} for folder in (*self.sweeps.folders, *self.rehearsals.folders)}
        tracking = self.config.tracking
        self._forwarder = Forwarder(shared, tracking.experiment, tracking.uri)
        self._forwarder.start()

    def _live_steps(self, names: Collection[str]) -> set[tuple[str, str]]:
        """Those that an earlier workflow left in the queue. They go on as they were submitted."""
        jobs = follow_jobs(self._earlier_jobs) if self.config.cluster else submitted_jobs()
        live = set()
        for name in names:
            run, resolved = self.runs[name], run_folder(name).requested
            for step, job in jobs_of(name, run, self.store, jobs):
                remedy = f"Wait for it, or end it with `scancel {job.id}`."
                if not self.config.cluster:
                    raise UserError(
                        f"{step} of {name} is Slurm job {job}. {remedy} Or add --profile."
                    )
                unused = {key for key, users in _USED_BY.items() if step not in users}
                unused -= {"evaluate"} if run.decontaminates else set()
                unused.add("sweep")  # each of its jobs has a run file of its own
                then = load_run(resolved) if resolved.exists() else run
                if then.model_dump(exclude=unused) != run.model_dump(exclude=unused):
                    raise UserError(
                        f"{run_file(name)} has changed since job {job.id} was queued for {step}. "
                        f"{remedy} Training goes on from its last checkpoint."
                    )
                say(f"{step} of {name} is already job {job}. Following it.")
                live.add((step, name))
        return live

    def stop(self, succeeded: bool) -> None:
        if self._forwarder:
            self._forwarder.stop()
        if not succeeded:
            return
        for folder in map(run_folder, self.runs.asked_for):
            if folder.twin_of or not has_measured_result(folder):
                continue
            if has_current_report(folder):
                print(f"\n{summarise(folder)}\n", flush=True)
            else:
                say(f"{folder.report} is out of date. `snakemake {folder.metrics}` renews it.")
        self.sweeps.show()
        self.rehearsals.show()
