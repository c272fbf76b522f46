"""Questions to Slurm, in forms that its old releases answer too."""

import math
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from snakelm.core.errors import UserError

_TIMEOUT_SECONDS = 120
_BUSY = "timed out|no answer|unable to contact|zero bytes|temporarily|try again"
_TOO_MANY_JOBS = "(Max|Grp)Submit"  # as in QOSMaxSubmitJobPerUserLimit
_PAUSES_SECONDS = (2, 10, 30)
_ENDING_SECONDS = 90
# Slurm's commands take options from these, and pass them on to a job's srun.
_OPTION_VARIABLE = re.compile("S(ACCT|ACCTMGR|BATCH|CANCEL|CONTROL|INFO|LURM|QUEUE|RUN)_")
# These only say which Slurm it is, and where and on whose account a job runs.
_HONOURED_VARIABLE = re.compile(
    r"SLURM_(CONF\w*|CLUSTERS|JWT)|SBATCH_(ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT|WCKEY)"
)


class NotNow(UserError):
    """Slurm is busy or out of reach. It may agree later."""


class QueueFull(UserError):
    """The user, or the account, has as many jobs in the queue as it may."""


def slurm(*command: str) -> str:
    """The output of one of Slurm's commands. A refusal is raised in Slurm's own words."""
    for pause in _PAUSES_SECONDS:
        with suppress(NotNow):
            return ask_once(*command)
        time.sleep(pause)
    return ask_once(*command)


def slurm_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _HONOURED_VARIABLE.fullmatch(name) or not _OPTION_VARIABLE.match(name)
    }


def ask_once(*command: str, script: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=script,
            env=slurm_environment(),
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise UserError(
            f"there is no {command[0]} here. Use a Slurm profile on a cluster's login node."
        ) from None
    except subprocess.TimeoutExpired:
        raise NotNow(f"{command[0]} got no answer in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        words = done.stderr.strip() or f"{command[0]} failed"
        if re.search(_TOO_MANY_JOBS, words):
            raise QueueFull(words)
        raise NotNow(words) if re.search(_BUSY, words, re.IGNORECASE) else UserError(words)
    return done.stdout


def slurm_log(number: str) -> Path:
    """Relative, since sbatch gives a meaning to a % anywhere in it."""
    return Path(".snakemake/slurm_logs", f"{number}.log")


def has_slurm() -> bool:
    return shutil.which("squeue") is not None


def seconds_of(duration: str) -> float:
    """Of Slurm's [DAYS-][HOURS:]MINUTES:SECONDS. Its words, such as UNLIMITED, mean no end."""
    if not duration[:1].isdigit():
        return math.inf
    parts = map(int, reversed(re.split("[-:]", duration)))
    return sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


@dataclass(frozen=True)
class Nodes:
    """Nodes of one make in one partition."""

    partition: str
    is_default: bool
    limit_minutes: float
    count: int
    cpus: int
    memory_mb: int
    gres: str  # as in dcu:z100:4(S:0-1),nic:2

    def devices(self, name: str) -> int:
        pattern = rf"(?:^|,){re.escape(name)}(?::[^:,(]+)*?:(\d+)(?=$|[,(])"
        return sum(map(int, re.findall(pattern, self.gres)))


@cache
def list_nodes() -> list[Nodes]:
    """Empty where there is no Slurm, so that a dry run works on any machine."""
    if not has_slurm():
        return []
    try:
        table = slurm("sinfo", "--all", "--exact", "--noheader", "--format=%P|%l|%D|%c|%m|%G")
    except UserError:  # if it matters, sbatch will say the same
        return []
    rows = re.findall(r"^(.+?)(\*?)\|(.+)\|(\d+)\|(\d+)\|(\d+)\|(.*)$", table, re.MULTILINE)
    return [
        Nodes(name, bool(star), seconds_of(limit) / 60, int(count), int(cpus), int(memory), gres)
        for name, star, limit, count, cpus, memory, gres in rows
    ]


def nodes_in(partitions: str | None) -> list[Nodes]:
    """`partitions` is as sbatch takes it. None is the default one."""
    return [
        nodes
        for nodes in list_nodes()
        if (nodes.partition in partitions.split(",") if partitions else nodes.is_default)
    ]


def fewest_cpus(partitions: str | None) -> int:
    return min((nodes.cpus for nodes in nodes_in(partitions)), default=0)


@dataclass(frozen=True)
class LiveJob:
    id: str
    state: str
    place: str  # its nodes, or why it has none yet

    def __str__(self) -> str:
        return f"{self.id} {self.state} {self.place}".strip()


def job_label(step: str, wildcard: str) -> str:
    """A job's comment, by which a later workflow knows it."""
    return f"rule_{step}_wildcards_{wildcard}"


def _queue(*options: str) -> str:
    return slurm("squeue", "--all", f"--user={os.getuid()}", "--noheader", *options)


@dataclass(frozen=True)
class JobStatus:
    state: str
    reason: str  # for waiting


def job_statuses() -> dict[str, JobStatus]:
    """Of all the user's jobs that Slurm still remembers, by number."""
    table = _queue("--states=all", "--format=%i %T %r")
    rows = re.findall(r"^(\S+) (\S+) (.*)$", table, re.MULTILINE)
    return {number: JobStatus(state, reason) for number, state, reason in rows}


def live_jobs(only: str | None = None) -> dict[str, LiveJob]:
    """The jobs that will go on, of all labels or `only` one.

    One that is COMPLETING is waited for: it may end, or be on its way to a requeue.
    """
    give_up = time.monotonic() + _ENDING_SECONDS
    while True:
        jobs = {label: job for label, job in listed_jobs().items() if only in (None, label)}
        live = {label: job for label, job in jobs.items() if job.state != "COMPLETING"}
        if live == jobs or time.monotonic() > give_up:
            return {k: job for k, job in jobs.items() if k in live or _will_go_on(k, job)}
        time.sleep(2)


def _will_go_on(label: str, completing: LiveJob) -> bool:
    """squeue shows no difference, but Slurm lets only a job that is being requeued be changed."""
    try:
        slurm("scontrol", "update", f"JobId={completing.id}", f"Comment={label}")
    except NotNow:
        raise
    except UserError:
        return False
    return True


def listed_jobs() -> dict[str, LiveJob]:
    """The user's jobs from this working folder, by label."""
    table = _queue("--sort=i", "--format=%i|%T|%R|%k|%Z")
    rows = (line.split("|", 4) for line in table.splitlines() if line.count("|") >= 4)
    return {
        label: LiveJob(job, state, place)
        for job, state, place, label, folder in rows
        if Path(folder).resolve() == Path.cwd()
    }


def show(kind: str, name: str) -> dict[str, str]:
    """The fields of a job, node or partition. Of a name that appears twice, the first."""
    line = slurm("scontrol", "--all", "--oneliner", "show", kind, name)
    return dict(reversed(re.findall(r"(\S+?)=(\S*)", line)))
