"""A server as a Slurm job in the site's runtime."""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from snakelm.config import RunConfig
from snakelm.config.project import load_project
from snakelm.config.site import freeze_site, load_site
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.core.files import write_private
from snakelm.core.records import Record
from snakelm.data.sources.local import local_files
from snakelm.serve.served import CPU_CACHE_TOKENS, KEY_VARIABLE, READY, Served
from snakelm.steps.registry import find_step
from snakelm.steps.resources import Resources
from snakelm.workflow.logged import pass_on_signals
from snakelm.workflow.runtime import Runtime
from snakelm.workflow.slurm.allocation import Allocation
from snakelm.workflow.slurm.commands import ask_once, job_statuses, slurm_log
from snakelm.workflow.slurm.preflight import check_request
from snakelm.workflow.slurm.request import request_for

_NOTES = Path(".snakemake/snakelm/servers")
_ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED")
_USUAL_MINUTES = 240
_NOTICE_SECONDS = 120  # before the time limit, when it stops taking requests
_LONGEST_PAUSE_SECONDS = 20


class _Note(Record):
    """Slurm's records are open to other users, so the key travels in this private file."""

    arguments: list[str]
    visible: list[Path]
    node_class: str
    key: str | None


def submit_server(
    served: Served, model: str, flags: list[str], profile: Path, minutes: int | None
) -> None:
    """Queue it, and show its log until it is ready."""
    site, options, found = load_site(), served.options, served.found
    settings = profile / "cluster.yaml"
    if not (settings.is_file() and (cluster := load_project(files=[settings]).cluster)):
        raise UserError(
            f"--profile {profile} is no Slurm profile of snakelm's. In a folder that "
            "`snakelm init` has made, give slurm-dcu or slurm-gpu."
        )
    # A hub's model has been downloaded by now, and the node may have no network.
    folder = Path(model).expanduser() if Path(model).expanduser().exists() else found.folder
    run = RunConfig.model_validate(
        {"model": served.config, "weights": str(folder), "inference": served.settings}
    )
    name = found.run_folder.name if found.run_folder else served.name
    needs = _needs(served, minutes or _USUAL_MINUTES)
    request = request_for("inference", name, run, site, cluster.gres, needs=needs)
    request = replace(request, minutes=minutes or request.minutes)
    (runtime := Runtime(site)).check(on_cluster=True)
    check_request(request, "the server")
    runtime.cache.freeze_container_files()
    runtime.prepare()
    freeze_site(site)

    named = [path for path in (found.folder, options.tokenizer, options.gemm_profile) if path]
    note = _Note(
        arguments=["serve", *flags, "--", str(folder)],
        # In the hub's cache, each file is a link out of its folder.
        visible=[folder, *(file for path in named for file in local_files(str(path)))],
        node_class=request.class_name,
        key=options.key,
    )
    write_private(path := _NOTES / f"{secrets.token_hex(8)}.json", note.model_dump_json(indent=2))
    is_own_key = bool(os.environ.pop(KEY_VARIABLE, None))  # Slurm may store a job's environment
    slurm_log("").parent.mkdir(parents=True, exist_ok=True)
    notice = min(_NOTICE_SECONDS, 30 * request.minutes)
    own = ["--job-name=serve", f"--output={slurm_log('%j')}", f"--signal=B:USR1@{notice}"]
    command = shlex.join([sys.executable, "-m", "snakelm", "serve-job", str(path)])
    answer = ask_once(
        "sbatch",
        "--parsable",
        *request.sbatch_options(),
        *own,
        script=f"#!/bin/sh\nexec {command}\n",
    )
    number = answer.strip().partition(";")[0]
    say(f"Queued job {number}, for {request.minutes} minutes. `scancel {number}` ends it.")
    if options.key and not is_own_key:
        say(f"API key: {options.key}")
    say(f"Its log is {slurm_log(number)}. Ctrl-C here leaves it queued or running.")
    _follow(number)


def _needs(served: Served, minutes: int) -> Resources:
    """Those of generating and, without devices, room for the KV cache."""
    usual, config = find_step("inference").resources, served.config
    tokens = served.options.kv_cache_tokens or max(CPU_CACHE_TOKENS, config.context_length)
    cache_gb = 8e-9 * config.depth * config.hidden_size * tokens / served.settings.ranks

    def memory_gb(run: RunConfig, has_devices: bool) -> float:
        return usual.memory_gb(run, has_devices) + (0 if has_devices else cache_gb)

    return replace(usual, memory_gb=memory_gb, minutes=lambda run: minutes)


def _follow(number: str) -> None:
    log, shown, pause, reason = slurm_log(number), 0, 1.0, "None"
    while True:
        status = job_statuses().get(number)
        lines = log.read_text("utf-8", "replace").split("\n")[:-1] if log.exists() else []
        for line in lines[shown:]:
            say(line)
            if line.startswith(READY):
                return
        shown = len(lines)
        if status is None or status.state not in _ALIVE:
            raise UserError(f"job {number} has ended before it could serve. See {log}.")
        if status.state == "PENDING" and status.reason != reason:
            say(f"It is waiting: {(reason := status.reason)}.")
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)


def run_in_job(path: Path) -> int:
    """Returns the exit status."""
    note, site, job = _Note.read(path), load_site(), Allocation.current()
    kind = site.nodes[note.node_class]
    variables = job.variables(site, kind) | ({KEY_VARIABLE: note.key} if note.key else {})
    visible = [Path.cwd(), *note.visible]
    command = Runtime(site).command(
        note.arguments, devices=True, visible=visible, variables=variables
    )
    srun = job.srun(kind.numa_nodes, may_stop_early=False)
    process = subprocess.Popen([*srun, *command.arguments], env=command.environment())
    # srun answers SIGTERM by killing its tasks.
    pass_on_signals(process, dict.fromkeys((signal.SIGTERM, signal.SIGUSR1), signal.SIGUSR1))
    return process.wait()
