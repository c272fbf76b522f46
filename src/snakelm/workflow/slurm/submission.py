"""Handing one of Snakemake's jobs to sbatch."""

import shlex
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_slurm.submit_string import get_submit_command
from snakemake_executor_plugin_slurm.utils import get_job_wildcards, set_gres_string
from snakemake_executor_plugin_slurm.validation import (
    validate_or_get_slurm_job_id,
    validate_slurm_extra,
)

from snakelm.workflow.slurm.adoption import label_of
from snakelm.workflow.slurm.commands import ask_once, slurm_log


def submit(step: Any, command: str) -> str:
    """Returns the job's number. It asks only once, since a lost answer may hide a new job."""
    log = slurm_log("%j")
    log.parent.mkdir(parents=True, exist_ok=True)
    answer = ask_once(*_sbatch_command(step, log), script=f"#!/bin/sh\n{command}\n")
    return validate_or_get_slurm_job_id(answer.strip().partition(";")[0], answer)


def _sbatch_command(step: Any, log: Path) -> list[str]:
    validate_slurm_extra(step)
    common = {
        "run_uuid": f"{step.name}:{get_job_wildcards(step)}".rstrip(":"),  # the job's name
        "slurm_logfile": log,
        "comment_str": label_of(step),
        "workdir": Path.cwd(),
        "account": "",
        "partition": "",
    }
    command = shlex.split(get_submit_command(step, common))
    # The plugin would guess the first two, and refuse a type of device such as v100-32.
    own = {"account": "slurm_account", "partition": "slurm_partition", "gres": "gres"}
    command += [
        f"--{name}={value}" for name, key in own.items() if (value := step.resources.get(key))
    ]
    return command if step.resources.get("gres") else command + shlex.split(set_gres_string(step))
