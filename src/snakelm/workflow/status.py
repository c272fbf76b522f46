"""Where each run stands, from its files and from Slurm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.config import RunConfig, RunFolder, load_run
from snakelm.config.paths import STEPS, run_folder
from snakelm.config.points import point_folders, sweep_table
from snakelm.config.twin import has_measured_result
from snakelm.core.events import Event, read_events
from snakelm.core.files import lock_file
from snakelm.data.store import DataStore
from snakelm.report.results import has_current_report
from snakelm.steps.registry import steps_with_rules
from snakelm.steps.settings import last_start
from snakelm.workflow.causes import last_lines
from snakelm.workflow.runs import begun_runs
from snakelm.workflow.slurm.commands import LiveJob, has_slurm, job_label, listed_jobs
from snakelm.workflow.slurm.failures import failures_since

_SHARD_STEPS = ("clean_shard", "shard")


@dataclass(frozen=True)
class RunStatus:
    run: str
    state: str
    job: str | None
    step: int
    steps: int
    loss: float | None
    checkpoint: str | None
    log: str | None
    is_rehearsal: bool = False  # then the other fields are the twin's

    def __str__(self) -> str:
        loss = "" if self.loss is None else f", loss {self.loss:.4f}"
        rows = {
            "Job": self.job,
            "Step": f"{self.step:,} of {self.steps:,}{loss}" if self.steps else None,
            "Checkpoint": self.checkpoint,
            "Log": self.log,
        }
        lines = [f"  {label:12}{text}" for label, text in rows.items() if text]
        title = f"{self.run}: {self.state}"
        if self.is_rehearsal:
            title = f"{self.run}: only a rehearsal, {self.state}. The real run has not begun."
        return "\n".join([title, *lines])


def submitted_jobs() -> dict[str, LiveJob]:
    """A folder that has never used Slurm does not ask it."""
    has_used_it = Path(".snakemake/slurm_logs").exists() or any(
        last_start(run_folder(name)) == "cluster" for name in begun_runs()
    )
    return listed_jobs() if has_used_it and has_slurm() else {}


def has_begun_for_real(
    name: str, run: RunConfig, store: DataStore, jobs: Mapping[str, LiveJob]
) -> bool:
    """Whether the run has a job, a checkpoint or a result.

    One that was submitted counts as having a job, since this host or user may not see the queue.
    """
    folder = run_folder(name)
    made = [folder.trained, folder.model, folder.generation, folder.events("pretrain")]
    made += [*folder.checkpoints.glob("*"), *(point.outcome for point in point_folders(folder))]
    shared = {*_SHARD_STEPS, *dict(store.all_entries(run))}  # such a job may be another run's
    has_job = any(step not in shared for step, _ in jobs_of(name, run, store, jobs))
    has_result = has_measured_result(folder) or any(path.exists() for path in made)
    return has_job or has_result or last_start(folder) == "cluster"


def jobs_of(
    name: str, run: RunConfig, store: DataStore, jobs: Mapping[str, LiveJob]
) -> Iterator[tuple[str, LiveJob]]:
    """The run's steps that have a job, those that it shares with other runs included."""
    entries = store.all_entries(run)
    for step in steps_with_rules():
        for key in [path.name for rule, path in entries if rule == step] or [name]:
            if job := jobs.get(job_label(step, key)):
                yield step, job
    for step in _SHARD_STEPS:
        shards = tuple(job_label(step, f"{path.name}_") for _, path in entries)
        yield from ((step, job) for label, job in jobs.items() if label.startswith(shards))
    for point in point_folders(run_folder(name)):
        if job := jobs.get(job_label("sweep_point", f"{name}_{point.root.name}")):
            yield f"sweep point {point.root.name}", job


def status_of(
    name: str, store: DataStore, jobs: Mapping[str, LiveJob], run: RunConfig | None = None
) -> RunStatus:
    """`run` serves if the run's folder has no copy of its settings."""
    folder = run_folder(name)
    copy = folder.requested if folder.requested.exists() else folder.config
    if run is None or copy.exists():
        run = load_run(copy)
    is_rehearsed = last_start(folder) == "rehearsal" and folder.twin.config.exists()
    if is_rehearsed and not has_begun_for_real(name, run, store, jobs):
        twin = status_of(folder.twin.name, store, {})
        is_unreported = twin.state == "complete" and not folder.metrics.exists()
        state = "idle after its twin" if is_unreported else twin.state
        return replace(twin, run=name, state=state, is_rehearsal=True)
    logs = {step: folder.log(step) for step in steps_with_rules()}
    logs |= {f"sweep point {p.root.name}": p.log("sweep_point") for p in point_folders(folder)}
    logs |= {log.stem: log for log in folder.log("shard").parent.glob("*-*.log")}  # side by side
    logged = [step for step, log in logs.items() if log.exists()]
    step = max(logged, key=lambda step: logs[step].stat().st_mtime, default=None)
    last_logged = logs[step].stat().st_mtime if step else 0
    step, job = next(jobs_of(name, run, store, jobs), (step, None))
    if job:
        state = f"{'queued for' if job.state == 'PENDING' else 'running'} {step}"
    elif failure := next(jobs_of(name, run, store, failures_since(last_logged)), None):
        state = f"{failure[0]} failed: {failure[1].place}"
    else:
        state = _state_without_a_job(folder, step, logs)
    events = read_events(folder.events("pretrain"))
    taken = [e for e in events if e["event"] == "step"]
    steps = run.train.steps if run.trains else 0
    told = [e["tags"].get("train.steps", 0) for e in events if e["event"] == "start"]
    # `snakelm train` may have gone on, and only the trainer knows how long an epoch is.
    if run.train.epochs or (told and not job):
        steps = told[-1] if told else 0
    checkpoints = list(list_checkpoints(folder.checkpoints).values())
    return RunStatus(
        run=name,
        state=state,
        job=str(job) if job else None,
        step=taken[-1]["step"] if taken else 0,
        steps=steps,
        loss=taken[-1]["loss"] if taken else None,
        checkpoint=str(checkpoints[-1]) if checkpoints else None,
        log=str(logs[step]) if step else None,
    )


def _state_without_a_job(folder: RunFolder, step: str | None, logs: Mapping[str, Path]) -> str:
    is_reported = has_measured_result(folder)
    if is_reported and step in (None, "report") and not has_current_report(folder):
        return "changed since its report"
    if step is None:
        if list_checkpoints(folder.checkpoints) and not is_reported:  # as by `snakelm train`
            return "idle after pretrain" if folder.trained.exists() else "begun outside a workflow"
        if last_start(folder) == "cluster" and not is_reported:
            return "started on a cluster, with no job that can be seen from here"
        return "complete" if is_reported else "not begun"
    with logs[step].open("ab") as log:
        if lock_file(log) is False:
            return f"running {step}"
    if step == "report" and is_reported:
        return "complete"
    if step == "sweep" and sweep_table(folder).exists():
        return "idle after sweep"
    is_shared = step.partition("-")[0] in (*_SHARD_STEPS, "clean_corpus", *STEPS)
    if is_shared and step not in STEPS:  # it leaves no events
        return f"idle, and was last in {step}"
    last = (read_events(folder.events(step)) or [{}])[-1]
    if last.get("status") != "failed" and (error := _error_before_any_event(folder, step, last)):
        return f"{step} failed: {error}"
    if last.get("status") == "failed":
        return f"{step} failed: {last['error'].splitlines()[0]}"
    return f"idle after {step}" if last.get("status") == "finished" else f"stopped in {step}"


def _error_before_any_event(folder: RunFolder, step: str, last: Event) -> str | None:
    log = folder.root / "logs" / "latest" / f"{step}.log"
    if not log.exists() or log.stat().st_mtime < last.get("time", 0):
        return None
    errors = (line for line in last_lines(log) if line.startswith("error: "))
    return next(errors, "").removeprefix("error: ")
