"""Ends every rank when one raises, is killed or hangs, and names the first.

Ranks report through files in the run's folder: unlike a collective, that works whoever has died.
"""

import json
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch.distributed as dist

from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.launch.torchrun import abort_rank
from snakelm.parallel.mesh import Mesh

POLL_SECONDS = 0.5
ANSWER_SECONDS = 3  # how long a living rank may take to report


@dataclass(frozen=True)
class Report:
    rank: int
    time: float
    kind: str  # raised; stuck, in its own work; or waiting, for other ranks
    detail: str


def name_first_failure(reports: list[Report], ranks: int) -> str:
    first = {report.kind: report for report in sorted(reports, key=lambda r: -r.time)}
    silent = sorted(set(range(ranks)) - {report.rank for report in reports})
    if raised := first.get("raised"):
        if not silent and all(report.detail == raised.detail for report in reports):
            return raised.detail  # the run's problem, not one rank's
        return f"rank {raised.rank} failed first: {raised.detail}"
    if silent:
        return f"rank {', '.join(map(str, silent))} stopped answering: killed, frozen or cut off"
    if stuck := first.get("stuck"):
        return f"rank {stuck.rank} hung at {stuck.detail}"
    places = "; ".join(f"rank {report.rank} at {report.detail}" for report in reports[:8])
    return f"no progress within parallel.timeout_seconds or io_timeout_seconds: {places}"


class Watchdog:
    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self._folder, self._rank, self._layout = folder, mesh.rank, mesh.layout
        self._watched = threading.get_ident()
        self.tick()
        self.done = threading.Event()

    def tick(self, io: bool = False) -> None:
        """Say that this rank is making progress, and whether it now waits for storage."""
        layout = self._layout
        self._due = time.monotonic() + (layout.io_timeout_seconds if io else layout.timeout_seconds)

    def watch(self) -> None:
        while not self.done.wait(POLL_SECONDS):
            if time.monotonic() > self._due or self._folder.exists():
                verdict = self.report(*self._whereabouts())
                if not self.done.wait(ANSWER_SECONDS):  # the rank may yet fail by itself
                    abort_rank(verdict)

    def _whereabouts(self) -> tuple[str, str]:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        torch_folder = str(Path(dist.__file__).parents[1])
        own = next(frame for frame in reversed(stack) if torch_folder not in frame.filename)
        in_torch = own is not stack[-1] or own.name == "wait" or own.filename.endswith("mesh.py")
        return "waiting" if in_torch else "stuck", f"{own.filename}:{own.lineno} ({own.name})"

    def report(self, kind: str, detail: str) -> str:
        """Post this rank's state, give the others time to post theirs, and return the verdict."""
        own = Report(self._rank, time.time(), kind, detail)
        try:
            write_text(self._folder / f"{self._rank}.json", json.dumps(asdict(own)))
        except OSError:  # a full disk, most likely
            return f"rank {self._rank} failed: {detail}"
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            reports = [Report(**json.loads(p.read_text())) for p in self._folder.glob("*.json")]
            if len(reports) == self._layout.ranks or time.monotonic() > deadline:
                return name_first_failure(reports, self._layout.ranks)
            time.sleep(0.1)


@contextmanager
def guard(folder: Path, mesh: Mesh) -> Iterator[Watchdog]:
    """Watch the block. An error on any rank leaves it on all of them as the same UserError."""
    if mesh.rank == 0:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
    mesh.barrier()
    watchdog = Watchdog(folder, mesh)
    if mesh.layout.ranks == 1:
        yield watchdog
        return
    threading.Thread(target=watchdog.watch, daemon=True).start()
    try:
        yield watchdog
    except Exception as error:
        watchdog.done.set()
        raise UserError(watchdog.report(*_classify(error))) from None
    finally:
        watchdog.done.set()


def _classify(error: BaseException) -> tuple[str, str]:
    if isinstance(error, UserError | OSError):
        return "raised", str(error)
    cause = error
    while cause.__cause__:  # pipeline stages wrap what they catch
        cause = cause.__cause__
    if isinstance(cause, dist.DistError) or "gloo" in str(cause):
        return "waiting", str(cause).partition("\n")[0]
    return "raised", f"{cause!r}\n{''.join(traceback.format_exception(cause))}"
