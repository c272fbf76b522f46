"""Which workflows are alive in this folder. Many shared file systems have no locks to tell."""

import atexit
import os
import shutil
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_ENTRIES = Path(".snakemake/snakelm/workflows")
_SNAKEMAKE_LOCKS = Path(".snakemake/locks")
_BEAT_SECONDS = 15
_SILENT_SECONDS = 120  # after which a workflow on another host counts as dead


def entry_of(pid: int) -> Path:
    return _ENTRIES / f"{pid} on {socket.gethostname()}"


class Presence:
    def __init__(self) -> None:
        """Enter this process. If it is alone, any lock of Snakemake's is a dead one's."""
        self._entry = entry_of(os.getpid()).absolute()
        _ENTRIES.mkdir(parents=True, exist_ok=True)
        self._entry.write_text("")
        self._beat()
        threading.Thread(target=self._keep_beating, daemon=True).start()
        atexit.register(self._entry.unlink, missing_ok=True)
        if live_workflows() == [self._entry.name]:
            shutil.rmtree(_SNAKEMAKE_LOCKS, ignore_errors=True)

    def mark_started(self) -> None:
        """All checks have passed."""
        self._entry.write_text("started")
        self._beat()

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(self._entry, (time.time(),) * 2)  # by this host's clock, not the server's

    def _keep_beating(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self._beat()


def has_started(pid: int) -> bool:
    with suppress(FileNotFoundError):
        return entry_of(pid).stat().st_size > 0
    return False


def live_workflows() -> list[str]:
    """Each as "PID on HOST"."""
    return [entry.name for entry in sorted(_ENTRIES.glob("[0-9]* on *")) if _is_alive(entry)]


def _is_alive(entry: Path) -> bool:
    pid = int(entry.name.split()[0])
    with suppress(FileNotFoundError, psutil.NoSuchProcess):
        heard = entry.stat().st_mtime
        if entry != entry_of(pid):
            return time.time() - heard < _SILENT_SECONDS
        process = psutil.Process(pid)
        # A process that was born since then has only inherited the number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < heard + 2
    return False
