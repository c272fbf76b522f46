"""One attempt at a step, in the site's runtime: here, or on all tasks of a Slurm job.

The step waits for this process to start, so it imports the rest later, or only where needed.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from snakelm.config import load_run
from snakelm.config.paths import RESULTS, run_folder
from snakelm.config.points import PointFolder
from snakelm.config.site import load_site
from snakelm.core.console import MARKING_VARIABLE, TERMINAL_VARIABLE
from snakelm.core.errors import UserError
from snakelm.core.files import write_text
from snakelm.core.ranks import host_name
from snakelm.core.redaction import Redactor
from snakelm.workflow.logged import StepOutput, pass_on_signals
from snakelm.workflow.messages import CONSOLE_VARIABLE, Messages
from snakelm.workflow.runtime import Runtime
from snakelm.workflow.runtime.shell import Command
from snakelm.workflow.slurm.allocation import Allocation, resubmit_note

if TYPE_CHECKING:
    from snakelm.steps.registry import Step

_LAST_CALL_SECONDS = 5  # before the time limit, after which a job cannot requeue itself
_REQUEUE_SECONDS = 60  # for Slurm to end an attempt that has asked for that
# The first describes the host, and the others need the harness, which only the host has.
_NEVER_IN_RUNTIME = ("rehearsal", "download_evaluation", "score_tasks")


class Attempt:
    def __init__(self, step: str, name: str, entry: str = "", shard: str = "") -> None:
        """`name` is a run's, RUN/rehearsal or RUN/sweep/POINT. `entry` is a key of the store."""
        self.step, self.name = step, name
        self.folder, self.site = run_folder(name), load_site()
        data = str(self.site.data_folder)
        self.arguments = ["step", step, str(self.folder.requested), f"--data-dir={data}"]
        self.arguments.append(f"--out={self.folder.root}")
        self.arguments += [f"--{k}={v}" for k, v in {"entry": entry, "shard": shard}.items() if v]
        # Shards, and the data sets of a blend, are made side by side, so each has its own log.
        is_one_of_many = shard or (entry and load_run(self.folder.requested).corpus.blend)
        self.title = "-".join(filter(None, [step, entry, shard])) if is_one_of_many else step

    def run(self, place: str, log: Path) -> int:
        """`place` is workstation, submit-host or job. Returns the exit status."""
        redact = Redactor(self.site.runtime.variables)
        messages = Messages(log) if CONSOLE_VARIABLE in os.environ else None
        echo = messages is None or place == "job"  # Slurm's log is no console
        with StepOutput(self.folder.log(self.title), log, redact, messages, echo) as output:
            status = self._run(output, place, log)
        output.tell("exit", b"%d" % status)
        return status

    def _run(self, output: StepOutput, place: str, log: Path) -> int:
        try:
            if self.step == "sweep_point":
                status = self._measure_point(output, place, log)
            else:
                status = self._start(output, place)
        except UserError as error:
            output.say(f"error: {error}", "detail")  # the console finds the cause in the log
            return 1
        if status == 0:
            self._record_settings()
        return status if status >= 0 else 128 - status

    @cached_property
    def _described(self) -> "Step":
        from snakelm.steps.registry import find_step

        return find_step(self.step)

    @cached_property
    def _record_settings(self) -> Callable[[], None]:
        """As they are when this is first read, since a file that they name may change later."""
        if not self._described.settings:
            return lambda: None
        from snakelm.steps.settings import record_settings, settings_of

        settings = settings_of(self.folder, self.step, load_run(self.folder.requested))
        return partial(record_settings, self.folder, self.step, settings)

    def _read_settings(self) -> None:
        """While the step starts. It has all the same to import before it reads a file."""
        with suppress(UserError, OSError):  # the step will say so
            _ = self._record_settings

    def _measure_point(self, output: StepOutput, place: str, log: Path) -> int:
        from snakelm.workflow.sweeps import begin_afresh, kills_for_memory, record_lack_of_memory

        begin_afresh(point := PointFolder(self.folder.root))
        kills_before = kills_for_memory()
        if status := self._start(output, place):
            output.drain()
            if record_lack_of_memory(point, log, kills_for_memory() > kills_before):
                words = "It ran out of memory. Its row will say so, and the sweep goes on."
                output.say(words, "result")
                return 0
        return status

    def _start(self, output: StepOutput, place: str) -> int:
        return self._in_job(output) if place == "job" else self._here(output, place)

    def _here(self, output: StepOutput, place: str) -> int:
        self._announce(output, host_name())
        on_host = [sys.executable, "-m", "snakelm", *self.arguments]
        is_on_host = place == "submit-host" or self.step in _NEVER_IN_RUNTIME
        command = Command(on_host) if is_on_host else self._in_runtime({})
        variables = self.site.variables() | command.carrier()
        process = output.start(command.arguments, variables | (_marking() if is_on_host else {}))
        pass_on_signals(process, {number: number for number in (signal.SIGTERM, signal.SIGUSR1)})
        self._read_settings()
        return process.wait()

    def _in_job(self, output: StepOutput) -> int:
        from snakelm.workflow.slurm.request import class_name_for

        job, site = Allocation.current(), self.site
        kind = site.nodes[class_name_for(self._described, self.name.partition("/")[0], site)]
        self._announce(output, job)
        resubmit_note(job.id).unlink(missing_ok=True)
        variables = job.variables(site, kind, self._described.has_devices)

        saved_before, is_training = self._saved_step(), self.step == "pretrain"
        command = self._in_runtime(variables)
        process = output.start(
            [*job.srun(kind.numa_nodes, is_training), *command.arguments],
            {"SLURM_RESTART_COUNT": str(job.attempt - 1), **command.carrier()},
        )
        # srun answers SIGTERM by killing its tasks.
        pass_on_signals(process, dict.fromkeys((signal.SIGTERM, signal.SIGUSR1), signal.SIGUSR1))
        self._read_settings()
        if not is_training:
            return process.wait()
        try:
            left = job.end - _LAST_CALL_SECONDS - time.time()
            if process.wait(left if math.isfinite(left) else None) == 0:
                return 0
            output.drain()
        except subprocess.TimeoutExpired:
            output.say("The time limit came before the last save. Raise stop_margin_minutes.")
        self._go_on_later(output, job, saved_before)
        return process.wait()

    def _go_on_later(self, output: StepOutput, job: Allocation, saved_before: int) -> None:
        """Whatever ended this attempt, only a new checkpoint earns another."""
        if (saved := self._saved_step()) <= saved_before:
            output.say("This attempt saved no new checkpoint, so it earns no other.")
            return
        write_text(resubmit_note(job.id), "")
        if not job.is_running():
            return
        output.say(f"Queueing job {job.id} again, to go on after step {saved}.")
        job.requeue()
        ended = []
        signal.signal(signal.SIGTERM, lambda *_: ended.append(True))
        give_up = time.monotonic() + _REQUEUE_SECONDS
        while not ended and time.monotonic() < give_up:
            time.sleep(0.1)

    def _saved_step(self) -> int:
        from snakelm.checkpoint.manifest import list_checkpoints

        return max(list_checkpoints(self.folder.checkpoints), default=0)

    def _announce(self, output: StepOutput, where: object) -> None:
        when = f"{datetime.now():%Y-%m-%d %H:%M:%S}"
        output.say(f"--- {when} {self.step} of {self.name}: {where}", "detail")

    def _in_runtime(self, variables: dict[str, str]) -> Command:
        """Only a container needs to be told of devices and paths."""
        self.site.data_folder.mkdir(parents=True, exist_ok=True)
        return Runtime(self.site).command(
            self.arguments,
            devices=bool(self.site.runtime.engine) and self._described.has_devices,
            visible=self._visible(),
            variables=variables | _marking(),
        )

    def _visible(self) -> Iterator[Path]:
        from snakelm.data.store import local_inputs
        from snakelm.evaluate.tasks import Task

        yield from (Path.cwd(), RESULTS, self.folder.root, self.site.data_folder)
        yield from local_inputs(run := load_run(self.folder.requested))
        yield from (path for name in run.evaluate.tasks for path in Task(name).files())


def _marking() -> dict[str, str]:
    """A container need not inherit the workflow's variables."""
    names = [MARKING_VARIABLE, *os.environ.keys() & {TERMINAL_VARIABLE}]
    return dict.fromkeys(names, "1")


def exec_in_runtime(arguments: list[str]) -> None:
    """Become a snakelm command in the site's runtime. Arguments that name paths are visible."""
    site = load_site()
    runtime = Runtime(site)
    runtime.check(on_cluster=site.runtime.engine != "docker")  # this may be a login node
    runtime.prepare()
    named = [Path(argument.rpartition("=")[2]) for argument in arguments]
    paths = [Path.cwd(), RESULTS, site.data_folder, *named]
    paths += [path.parent for path in named if len(path.parts) > 2 and not os.path.lexists(path)]
    visible = [path for path in paths if os.path.lexists(path)]
    command = runtime.command(arguments, devices=True, visible=visible, variables={})
    os.execvpe(command.arguments[0], list(command.arguments), command.environment())
