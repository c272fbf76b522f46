"""Snakemake's Slurm executor, for jobs that outlive a time limit, an outage and the workflow."""

import os
import shlex
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cache
from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_interface_executor_plugins import utils
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor

from snakelm.core.console import say, warn
from snakelm.core.errors import UserError
from snakelm.workflow.slurm.adoption import are_outputs_good, label_of, take_followed_job
from snakelm.workflow.slurm.allocation import resubmit_note
from snakelm.workflow.slurm.commands import (
    JobStatus,
    NotNow,
    QueueFull,
    job_statuses,
    listed_jobs,
    live_jobs,
    slurm,
    slurm_environment,
    slurm_log,
)
from snakelm.workflow.slurm.failures import record_failure
from snakelm.workflow.slurm.pending import ROUTINE_REASONS, lasting_cause
from snakelm.workflow.slurm.submission import submit
from snakelm.workflow.stale import is_stale_marker

_LONGEST_PAUSE_SECONDS = 30  # between questions to Slurm
_PAUSE_GROWTH = 1.2  # while nothing changes
_EXAMINING_SECONDS = 600  # between looks at the limits of a job that waits for one reason
_WAITING = ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_FORGOTTEN = JobStatus("", "")
_FAILURES = {
    *("BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
}


class SlurmExecutor(plugin.Executor):
    """What Snakemake calls a job is a step here. An active one has no number until it is queued."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        honoured = slurm_environment()  # inside a job, the plugin deletes SLURM_CONF with the rest
        super().__init__(workflow, logger)
        os.environ.update(honoured)

    def __post_init__(self) -> None:
        self._is_stopping = False
        self._labels: set[str] = set()
        self._adopted: set[str] = set()
        self._statuses: dict[str, JobStatus] = {}  # in the last round
        self._next_look: dict[tuple[str, str], float] = {}  # by number and reason
        self._lost_nodes: set[str] = set()  # the labels of jobs that did
        self._warnings: set[str] = set()
        # The plugin's own options are for the methods that this class replaces.
        self.workflow.executor_settings = plugin.ExecutorSettings(status_command=None)
        super().__post_init__()
        _quote_paths_for_the_shell()

    def additional_general_args(self) -> str:
        """No job step executor: a step calls srun itself."""
        return ""

    def get_job_args(self, job: Any) -> str:
        """A job would also wait for a folder and a file that go when the workflow ends."""
        lasting = [path for path in job.get_wait_for_files() if not is_stale_marker(path)]
        inputs = utils.format_cli_arg("--wait-for-files", lasting)
        return f"{RealExecutor.get_job_args(self, job)} {inputs}"

    def clean_old_logs(self) -> None:
        """The plugin would also delete the empty folder into which a queued job is to write."""

    def run_job(self, job: Any) -> None:
        self._labels.add(label_of(job))
        try:
            if followed := take_followed_job(job):
                self._adopt(job, followed.id)
            else:
                self._submit(job)
        except Exception as error:  # the thread pool would swallow it, and the step never end
            self.report_job_error(SubmittedJobInfo(job), f"{error} ")

    def _adopt(self, step: Any, number: str) -> None:
        self._adopted.add(number)
        self.report_job_submission(SubmittedJobInfo(step, number), register_job=False)

    def _submit(self, step: Any) -> None:
        if self._is_stopping:
            return
        label = label_of(step)
        try:
            # Slurm may have taken a job and then not answered.
            if live := live_jobs(label).get(label):
                return self._adopt(step, live.id)
        except UserError as error:
            return self._postpone(step, error)
        try:
            number = submit(step, self.format_job_exec(step))
        except (NotNow, QueueFull) as error:
            return self._postpone(step, error)
        self.logger.info(f"Job {step.jobid} has been submitted with SLURM jobid {number}")
        self.report_job_submission(SubmittedJobInfo(step, number))

    def _postpone(self, step: Any, cause: UserError) -> None:
        self._warn_once(f"Slurm takes no job for now, so the workflow waits: {cause}")
        self.report_job_submission(SubmittedJobInfo(step), register_job=False)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        for job in self._still_active(active_jobs) if active_jobs else ():
            yield job

    def _still_active(self, jobs: list[Any]) -> list[Any]:
        try:
            known = job_statuses()
        except UserError as error:
            self._warn_once(f"Slurm does not answer, so the workflow waits: {error}")
            return jobs
        before = self._statuses
        self._statuses = {j.external_jobid: known.get(j.external_jobid, _FORGOTTEN) for j in jobs}
        longer = min(
            _PAUSE_GROWTH * self.next_seconds_between_status_checks, _LONGEST_PAUSE_SECONDS
        )
        self.next_seconds_between_status_checks: Any = longer if self._statuses == before else None
        return [job for job in jobs if self._is_active(job, before.get(job.external_jobid))]

    def _is_active(self, job: Any, earlier: JobStatus | None) -> bool:
        """If not, the job's end has been reported, or another has taken its place."""
        if job.external_jobid is None:
            self.run_job(job.job)
            return False
        status = self._statuses[job.external_jobid]
        # A job that is being requeued passes through failures, and one that is new through reasons.
        if status.state != "COMPLETED" and status != earlier:
            return True
        if status.state in _WAITING:
            return self._can_start(job, status.reason)
        if status.state in ("COMPLETED", _FORGOTTEN.state, *_FAILURES):
            self._conclude(job, status.state)
            return False
        return True

    def _can_start(self, job: Any, reason: str) -> bool:
        number, now = job.external_jobid, time.monotonic()
        if reason in ROUTINE_REASONS or now < self._next_look.get((number, reason), now):
            return True
        with suppress(UserError):  # the next round will tell
            if cause := lasting_cause(number, reason):
                slurm("scancel", "--quiet", number)
                self._report_failure(job, f"could never start. {cause}")
                return False
            self._next_look[number, reason] = now + _EXAMINING_SECONDS
            advice = ". Whoever holds it must release it" if "Held" in reason else ""
            self._warn_once(f"job {number} waits in the queue: {reason}{advice}")
        return True

    def _conclude(self, job: Any, state: str) -> None:
        number, step = job.external_jobid, job.job
        has_earned_more = state != "COMPLETED" and resubmit_note(number).exists()
        # Only once, since the job may be what brings nodes down.
        if state == "NODE_FAIL" and label_of(step) not in self._lost_nodes:
            self._lost_nodes.add(label_of(step))
            has_earned_more = True
        if state == "CANCELLED":
            self._report_failure(job, "was cancelled.")
        elif state == "PREEMPTED" or has_earned_more:
            say(f"Job {number} has ended with work left. Submitting another.")
            self.run_job(step)
        elif state in _FAILURES:
            self._report_failure(job, f"ended as {state}.", is_in_its_log=state == "FAILED")
        elif number in self._adopted and not are_outputs_good(
            state, step.output, step.input, bool(self.dag.reason(step).missing_output)
        ):
            self.run_job(step)
        else:
            slurm_log(number).unlink(missing_ok=True)
            self.report_job_success(job)  # Snakemake then looks for its outputs

    def _report_failure(self, job: Any, how: str, is_in_its_log: bool = False) -> None:
        number = job.external_jobid
        if not is_in_its_log:
            record_failure(label_of(job.job), number, f"job {number} {how}")
        logs = [str(slurm_log(number))] if slurm_log(number).exists() else []
        self.report_job_error(job, f"job {number} {how} ", aux_logs=logs)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warn(text)

    def cancel(self) -> None:
        """Snakemake calls this while it handles Ctrl-C, and also a crash of its scheduler."""
        self._is_stopping = True
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            self.shutdown()
            warn("Snakemake has failed, but its jobs go on. The same command follows them again.")
            return
        # Also the jobs that are being asked about, or are yet to be taken over.
        labels = self._labels | set(map(label_of, self.dag.needrun_jobs()))
        cancelled = _cancel(labels)
        self.shutdown()  # it waits for submissions that have begun
        if cancelled := cancelled | _cancel(labels):
            say(f"Cancelled job(s) {', '.join(sorted(cancelled))}.")


def _cancel(labels: set[str]) -> set[str]:
    try:
        if numbers := {job.id for label, job in listed_jobs().items() if label in labels}:
            slurm("scancel", "--quiet", *numbers)
    except UserError as error:
        warn(f"jobs may still be in the queue, as `snakelm status` would show: {error}")
        return set()
    return numbers


@cache
def _quote_paths_for_the_shell() -> None:
    """Snakemake quotes with repr, so the shell would run `$( )` in a path with an apostrophe."""
    original = utils.format_cli_value

    def format_cli_value(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not (base64_encode or utils.is_quoted(value)):
            return shlex.quote(value)
        return original(value, quote, base64_encode)

    utils.format_cli_value = format_cli_value
