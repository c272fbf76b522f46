"""Taking over the jobs that a killed workflow left in the queue.

Snakemake's executor cannot, and would submit each again. So it is given an `sbatch` that answers
with the live job where there is one, and otherwise calls Slurm's.
"""

import os
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path

from snakelm.cluster.slurm import live_jobs, slurm
from snakelm.errors import UserError
from snakelm.files import atomic_file


def intercept_sbatch(folder: Path) -> None:
    """For this process's children. `folder` gets the stand-in."""
    folder = folder.absolute()
    path = os.pathsep.join(entry for entry in os.get_exec_path() if entry != str(folder))
    real = shutil.which("sbatch", path=path) or "sbatch"
    with atomic_file(folder / "sbatch") as script:
        command = shlex.join([sys.executable, "-m", __name__, real])
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
        script.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{path}"


def _submit(sbatch: str, *arguments: str) -> None:
    following = dict(pairwise(arguments))
    job = live_jobs().get(following.get("--comment", ""))
    if job is None:
        os.execvp(sbatch, [sbatch, *arguments])
    # The executor finds its jobs by their name.
    slurm("scontrol", "update", f"JobId={job.id}", f"JobName={following['--job-name']}")
    print(job.id)


if __name__ == "__main__":
    try:
        _submit(*sys.argv[1:])
    except UserError as error:
        sys.exit(str(error))
