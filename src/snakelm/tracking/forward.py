"""Carrying event files to MLflow, live beside the workflow or once on request."""

import threading
from collections.abc import Mapping
from pathlib import Path

from snakelm.config import RunFolder
from snakelm.config.tracking import resolve_uri
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.core.files import atomic_file
from snakelm.core.redaction import redact_addresses
from snakelm.tracking.store import Store, configure_mlflow, root_cause
from snakelm.tracking.tracked_run import TrackedRun, has_events, has_really_begun

_POLL_SECONDS = 3.0
# Opening the store takes a core for seconds. That should be over before training is timed.
_FIRST_POLL_SECONDS = 0.25
_RETRY_SECONDS = 30.0
_FLUSH_SECONDS = 120.0
_FLUSH_SECONDS_AFTER_FAILURE = 20.0
# Outside a workflow, only silence tells a killed step from one that runs elsewhere.
_SILENT_SECONDS = 3600.0
_REMEDY = "Nothing is lost: `snakelm sync` sends the rest later."


class Forwarder:
    """Sends the events of `runs`, each given with the event files of its shared steps."""

    def __init__(
        self, runs: Mapping[RunFolder, Mapping[str, Path]], experiment: str, uri: str | None = None
    ) -> None:
        self._runs = dict(runs)
        self._experiment = experiment
        self._uri = resolve_uri(uri)
        self._store: Store | None = None
        self._tracked: dict[RunFolder, TrackedRun] = {}
        self._warned = False
        self._failing = False
        self._stopping = threading.Event()
        # A daemon, so that a store that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._follow, name="mlflow-forwarder", daemon=True)

    def start(self) -> None:
        """Forward in the background. Trouble gives one warning and is never raised."""
        configure_mlflow()  # here: a thread that adds variables can break another thread's exec
        self._thread.start()

    def stop(self) -> None:
        """Send the rest, within a time limit, and close whatever has not ended."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_FLUSH_SECONDS_AFTER_FAILURE if self._failing else _FLUSH_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"MLflow at {redact_addresses(self._uri)} is too slow to wait for.")

    def sync(self) -> None:
        """Forward once, in this thread, and raise UserError if that fails."""
        if problem := self._forward(killed_after_seconds=_SILENT_SECONDS):
            raise UserError(
                f"{problem} The store is set by tracking.uri in config/config.yaml, "
                "or else by MLFLOW_TRACKING_URI."
            )

    def _follow(self) -> None:
        pause = _FIRST_POLL_SECONDS
        while not self._stopping.is_set():
            self._forward_or_warn(None)
            self._stopping.wait(_RETRY_SECONDS if self._failing else pause)
            pause = min(1.5 * pause, _POLL_SECONDS)
        self._forward_or_warn(0.0)

    def _forward_or_warn(self, killed_after_seconds: float | None) -> None:
        problem = self._forward(killed_after_seconds)
        self._failing = problem is not None
        if problem:
            self._warn_once(problem)

    def _warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"{problem} {_REMEDY}")

    def _forward(self, killed_after_seconds: float | None) -> str | None:
        """One pass over the runs. Returns the first problem; one bad run holds up no other."""
        begun = [folder for folder in self._runs if folder.config.exists() or has_events(folder)]
        try:
            for folder in filter(has_really_begun, begun):
                mirror_events(folder, self._runs[folder])
            if not any(map(has_events, begun)):
                return None
            if self._store is None or self._failing:
                self._store = Store(self._uri, self._experiment)
        except Exception as error:  # MLflow passes on the errors of every library under it
            return self._describe("events", error)
        problems = []
        for folder in begun:
            try:
                if folder not in self._tracked:
                    self._tracked[folder] = TrackedRun(self._store, folder)
                self._tracked[folder].send(killed_after_seconds)
            except Exception as error:
                self._tracked.pop(folder, None)
                problems.append(self._describe(folder.root, error))
        return problems[0] if problems else None

    def _describe(self, what: object, error: BaseException) -> str:
        return redact_addresses(
            f"cannot send {what} to MLflow at {self._uri}: {root_cause(error)}."
        )


def mirror_events(folder: RunFolder, shared: Mapping[str, Path]) -> None:
    """Bring the run's copies of the events of shared steps up to date.

    A copy outlives its original, since data may be cleared.
    """
    for step, original in shared.items():
        try:
            content = original.read_bytes()
        except FileNotFoundError:
            continue
        copy = folder.events(step)
        if not copy.exists() or copy.read_bytes() != content:
            with atomic_file(copy) as scratch:
                scratch.write_bytes(content)
