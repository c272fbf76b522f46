"""One trainer to a folder. The kernel holds the lock, so it ends with its process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from snakelm.config import RunFolder
from snakelm.console import warn
from snakelm.errors import UserError
from snakelm.files import lock_file

_DYING_SECONDS = 5  # a killed trainer keeps its lock until the write that it was in returns


@contextmanager
def try_lock(folder: RunFolder) -> Iterator[bool]:
    """Yield whether this process may write to the folder until the block ends."""
    folder.root.mkdir(parents=True, exist_ok=True)
    with (folder.root / ".trainer.lock").open("a") as file:
        give_up = time.monotonic() + _DYING_SECONDS
        while (locked := lock_file(file)) is False and time.monotonic() < give_up:
            time.sleep(0.1)
        if locked is None:
            warn(f"the file system of {folder.root} has no locks: start only one trainer on it")
        yield locked is not False


def folder_in_use(folder: RunFolder) -> UserError:
    return UserError(
        f"another trainer is running in {folder.root}. Wait for it, stop it with SIGTERM, "
        "or train in another folder."
    )
