"""Corrections to Snakemake's Slurm executor, whose version is pinned for their sake."""

import re
import shlex
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from snakelm.cluster.adoption import adopt_jobs, label_of
from snakelm.cluster.slurm import job_states, listed_jobs, slurm
from snakelm.console import say, warn
from snakelm.errors import UserError

_LONGEST_PAUSE_SECONDS = 30  # between questions to Slurm


def resubmit_note(job_id: str) -> Path:
    """A job leaves this when it has earned another attempt, in case it cannot requeue itself."""
    return Path(".snakemake/snakelm/resubmit", job_id)


@cache
def correct_executor() -> None:
    import snakemake_executor_plugin_slurm as plugin

    adopt_jobs(plugin.Executor)
    _notice_every_end(plugin.Executor)
    _go_on_after_progress(plugin.Executor)
    plugin.Executor.cancel = _cancel_every_job


@cache
def quote_paths_for_the_shell() -> None:
    """Snakemake quotes with repr, so the shell would run `$( )` in a path with an apostrophe."""
    from snakemake_interface_executor_plugins import utils

    original = utils.format_cli_value

    def format_cli_value(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not (base64_encode or utils.is_quoted(value)):
            return shlex.quote(value)
        return original(value, quote, base64_encode)

    utils.format_cli_value = format_cli_value


def _notice_every_end(executor: Any) -> None:
    """It would wait for ever for a job that preemption has cancelled, or Slurm has forgotten."""
    check = executor.check_active_jobs
    previous: dict[str, str] = {}

    async def check_active_jobs(self: Any, active: list[Any]) -> AsyncIterator[Any]:
        others = list(active)
        with suppress(UserError):  # the next round will tell
            states = job_states() if active else {}
            for each in active:
                number, state = each.external_jobid, states.get(each.external_jobid, "forgotten")
                # A job that is being requeued passes through such states too.
                has_lasted, previous[number] = previous.get(number) == state, state
                if (state == "PREEMPTED" and has_lasted) or (
                    state == "forgotten" and resubmit_note(number).exists()
                ):
                    others.remove(each)
                    _submit_again(self, each, state)
                elif state == "forgotten" and has_lasted:
                    others.remove(each)
                    self.report_job_success(each)  # Snakemake then looks for its outputs
        async for each in check(self, others):
            yield each
        pause = min(self.next_seconds_between_status_checks, _LONGEST_PAUSE_SECONDS)
        self.next_seconds_between_status_checks = pause

    executor.check_active_jobs = check_active_jobs


def _go_on_after_progress(executor: Any) -> None:
    """It would give up on a job that has earned another attempt and could not requeue itself."""
    report = executor.report_job_error

    def report_job_error(self: Any, failed: Any, msg: str | None = None, **options: Any) -> None:
        state = re.search("status is: '(FAILED|TIMEOUT)'", msg or "")
        if state and resubmit_note(failed.external_jobid).exists():
            return _submit_again(self, failed, state[1])
        return report(self, failed, msg, **options)

    executor.report_job_error = report_job_error


def _submit_again(executor: Any, ended: Any, state: str) -> None:
    say(f"Job {ended.external_jobid} ended as {state} with work left. Submitting another.")
    executor._job_submission_executor.submit(executor.run_job, ended.job)


def _cancel_every_job(executor: Any) -> None:
    """It would miss the jobs that it is asking about, is submitting, or has yet to take over."""
    labels = set(map(label_of, executor.workflow.dag.needrun_jobs()))
    executor._job_submission_executor.shutdown(wait=False, cancel_futures=True)
    _cancel(labels)
    executor.shutdown()  # it waits for submissions that have begun
    _cancel(labels)


def _cancel(labels: set[str]) -> None:
    try:
        if numbers := [job.id for label, job in listed_jobs().items() if label in labels]:
            slurm("scancel", "--quiet", *numbers)
    except UserError as error:
        warn(f"jobs may still be in the queue, as `snakelm status` would show: {error}")
