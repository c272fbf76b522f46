"""Compiling kernels at first use, into a cache that ranks and machines may share."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from snakelm.core.files import flush_to_disk

SWITCH = "SNAKELM_NATIVE"  # 0 turns all such kernels off
_COMPILE_SECONDS = 120

T = TypeVar("T")


class CompileError(RuntimeError):
    """Its message is one line, for the log."""

    @classmethod
    def of(cls, compiler: str, messages: str) -> "CompileError":
        lines = messages.strip().splitlines() or ["it failed"]
        first = next((line for line in lines if "error" in line.lower()), lines[-1])
        return cls(f"{compiler} cannot compile them: {first.strip()}")


def switched_off() -> str | None:
    return f"{SWITCH} is 0" if os.environ.get(SWITCH) == "0" else None


def cache_name(name: str, sources: Iterable[Path], *settings: object) -> str:
    """`name`, with a digest of all that decides the file's content."""
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return name.replace(".", f"-{digest.hexdigest()[:16]}.", 1)


def load_cached(name: str, make: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """Load that file of the cache, which `make` writes if it is not there."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        if not (path := home / "snakelm" / name).exists():
            _publish(path, make)
        return load(path)
    except CompileError:
        raise
    except (OSError, RuntimeError):  # the cache may be read-only, damaged or homeless
        with tempfile.TemporaryDirectory() as scratch:
            make(path := Path(scratch, name))
            return load(path)


def run_compiler(
    command: Sequence[str | Path], output: Path, variables: Mapping[str, str] | None = None
) -> None:
    """Raises OSError if there is no such program."""
    try:
        subprocess.run(
            [*command, "-o", output],
            env={**os.environ, **(variables or {})},
            check=True,
            capture_output=True,
            errors="replace",
            timeout=_COMPILE_SECONDS,
        )
    except subprocess.CalledProcessError as error:
        raise CompileError.of(str(command[0]), error.stdout + error.stderr) from None
    except subprocess.TimeoutExpired:
        raise CompileError.of(str(command[0]), f"it took over {_COMPILE_SECONDS} s") from None


def _publish(path: Path, make: Callable[[Path], None]) -> None:
    """Ranks that start together each make it, so none waits for a lock, and the first copy stays.

    On NFS, replacing a file would take it away from the other machines that have mapped it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        make(made := Path(scratch, path.name))
        flush_to_disk(made)
        with suppress(OSError):
            path.hardlink_to(made)
        if not path.exists():  # not every file system has links
            made.replace(path)
