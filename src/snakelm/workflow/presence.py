"""Which workflows are alive in this folder. Each holds a lock, which ends with its process."""

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from snakelm.files import atomic_file, lock_file

SBATCH_FOLDER = Path(".snakemake/snakelm/bin")
_ENTRIES = Path(".snakemake/snakelm/workflows")
_SNAKEMAKE_LOCKS = Path(".snakemake/locks")


def entry_of(pid: int) -> Path:
    return _ENTRIES / f"{pid} on {socket.gethostname()}"


class Presence:
    def __init__(self) -> None:
        """Enter this process. If it is alone, any lock of Snakemake's is a dead one's."""
        self._entry = entry_of(os.getpid())
        with atomic_file(self._entry) as scratch:  # it is never seen unlocked
            self._file = scratch.open("w")
            has_locks = lock_file(self._file)
        if has_locks and live_workflows() == [self._entry.name]:
            shutil.rmtree(_SNAKEMAKE_LOCKS, ignore_errors=True)

    def mark_started(self) -> None:
        """All checks have passed."""
        print("started", file=self._file, flush=True)


def has_started(pid: int) -> bool:
    with suppress(FileNotFoundError):
        return entry_of(pid).stat().st_size > 0
    return False


def live_workflows() -> list[str]:
    """Each as "PID on HOST"."""
    alive = []
    for entry in sorted(_ENTRIES.glob("[0-9]*")):
        with suppress(FileNotFoundError), entry.open("r+") as file:
            if lock_file(file) is False:
                alive.append(entry.name)
            else:
                entry.unlink()
    return alive
