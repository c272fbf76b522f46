"""Taking over the jobs that a killed workflow left in the queue. Each may end at any moment."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakelm.cluster.slurm import LiveJob, job_label, job_states, live_jobs, slurm
from snakelm.errors import UserError

_followed: dict[str, LiveJob] = {}  # by label, until Snakemake comes to the step


def follow_jobs(earlier: Mapping[str, LiveJob]) -> dict[str, LiveJob]:
    """The live jobs, and those of `earlier` that have succeeded since.

    `earlier` is the queue from before Snakemake looked for outputs, which it does only once.
    """
    live = live_jobs()
    gone = {k: job for k, job in earlier.items() if k not in live and job.state != "COMPLETING"}
    states = job_states() if gone else {}
    jobs = live | {label: job for label, job in gone.items() if states.get(job.id) == "COMPLETED"}
    _followed.update(jobs)
    return jobs


def adopt_jobs(executor: Any) -> None:
    """Snakemake's executor would submit a second copy of each."""
    from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

    submit = executor.run_job

    def run_job(self: Any, job: Any) -> None:
        wildcard = "_".join(job.wildcards)
        label = job_label(job.name, wildcard)
        followed = _followed.pop(label, None)
        try:
            live = live_jobs(label).get(label)
            if live and _rename(live, label, self.run_uuid):
                log = self.slurm_logdir / f"rule_{job.name}" / wildcard / f"{live.id}.log"
                adopted = SubmittedJobInfo(job, live.id, {"slurm_logfile": log})
                return self._report_job_submission_threadsafe(adopted)
            if (ended := live or followed) and _has_done_the_step(ended, job):
                return self.report_job_success(SubmittedJobInfo(job, ended.id))
        except UserError as error:
            return self._report_job_error_threadsafe(SubmittedJobInfo(job), str(error))
        return submit(self, job)

    executor.run_job = run_job


def _rename(job: LiveJob, label: str, name: str) -> bool:
    """The executor finds its jobs by name. False if this one has just ended."""
    try:
        slurm("scontrol", "update", f"JobId={job.id}", f"JobName={name}")
    except UserError:
        if live_jobs(label):
            raise
        return False
    return True


def _has_done_the_step(ended: LiveJob, step: Any) -> bool:
    state = job_states().get(ended.id)
    if state == "CANCELLED":
        raise UserError(f"job {ended.id} was cancelled. ")
    return state == "COMPLETED" and not _is_outdated(step.output, step.input)


def _is_outdated(outputs: Iterable[str], inputs: Iterable[str]) -> bool:
    """An earlier step may have run again since the job ended."""
    with suppress(FileNotFoundError):  # Snakemake waits for files that are slow to show
        newest = max((Path(path).stat().st_mtime for path in inputs), default=0)
        return any(Path(path).stat().st_mtime < newest for path in outputs)
    return False
