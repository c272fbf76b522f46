"""One run folder as MLflow shows it: a parent run, with a child for each step.

Each rehearsal is a run of its own, so the real run is never touched by one.
"""

import hashlib
import math
import time
from itertools import pairwise
from typing import Any

import orjson

from snakelm.config import RunFolder
from snakelm.config.paths import ALL_STEPS, OWN_STEPS
from snakelm.config.twin import holds_rehearsal
from snakelm.core.events import Attempt, StepOutline
from snakelm.tracking.curves import ALL_CURVES, MAIN_CURVES, CurveSender
from snakelm.tracking.reported import report_curves, report_figures, report_tags
from snakelm.tracking.store import Point, Store, StoredRun

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_PRECEDENCE = ("RUNNING", "FAILED", "KILLED", "FINISHED")  # of the steps' statuses, for the parent
_IDENTITY = "snakelm.identity"
_REHEARSAL = "rehearsal"  # the name of its event file
_REPORTED = "snakelm.reported_at"


class TrackedRun:
    """All that it remembers is a cache: after any error, throw it away and make another."""

    def __init__(self, store: Store, folder: RunFolder) -> None:
        self._store = store
        self._folder = folder
        self._outlines = {step: StepOutline(folder.events(step)) for step in ALL_STEPS}
        self._rehearsals = StepOutline(folder.events(_REHEARSAL))
        self._identity: str | None = None
        self._parent: StoredRun
        self._children: dict[str, StoredRun] = {}
        self._curves: dict[str, CurveSender] = {}

    def send(self, killed_after_seconds: float | None = None) -> None:
        """Send what is new.

        Give `killed_after_seconds` on the last call. The run is then closed, and a step that has
        no end and has been silent for that long counts as killed.
        """
        self._send_steps(killed_after_seconds)
        if self._rehearsals.refresh() and self._rehearsals.attempts:
            self._send_rehearsal(self._rehearsals.attempts[-1])

    def _send_steps(self, killed_after_seconds: float | None) -> None:
        for step in _steps_with_events(self._folder) - self._outlines.keys():
            self._outlines[step] = StepOutline(self._folder.events(step))
        news = {step for step, outline in self._outlines.items() if outline.refresh()}
        latest = {step: o.attempts[-1] for step, o in self._outlines.items() if o.attempts}
        closing = killed_after_seconds is not None
        if not latest or not (news or closing):
            return
        self._open_parent()
        statuses = {step: _status(a, killed_after_seconds) for step, a in latest.items()}
        for step, attempt in latest.items():
            if step in news or step not in self._children or attempt.end is None:
                self._send_step(step, statuses[step])
        last = max(latest, key=lambda step: latest[step].last_time)
        if statuses.get("report") == "FINISHED":
            self._send_report(latest["report"])
        over = closing or last == "report"
        status = min(statuses.values(), key=_PRECEDENCE.index) if over else "RUNNING"
        self._parent.set_status(status, latest[last].last_time)

    def _open_parent(self) -> None:
        """A run is known by its name and the moment it began to train, and until then by its path.

        So a folder can move, and one that is deleted and trained again is a new run.
        """
        untrained = _digest(self._folder.root.resolve())
        attempts = self._outlines["pretrain"].attempts
        identity = _digest(self._folder.name, _began(attempts)) if attempts else untrained
        if identity == self._identity:
            self._parent.reload()
            return
        store = self._store
        with store.creation_lock:
            self._parent = (
                store.find_run({_IDENTITY: identity})
                or store.find_run({_IDENTITY: untrained})
                or store.create_run(self._folder.name, self._start_time(), {_IDENTITY: identity})
            )
            self._parent.set_tags({_IDENTITY: identity, "folder": self._folder.root.resolve()})
            if real := self._folder.twin_of:
                note = f"The small twin that rehearsed {real.name}. No figure is of the full size."
                self._parent.set_tags({"twin_of": real.name, "mlflow.note.content": note})
        self._identity, self._children, self._curves = identity, {}, {}

    def _start_time(self) -> float:
        times = [a.start["time"] for step in OWN_STEPS for a in self._outlines[step].attempts]
        if self._folder.config.exists():
            times.append(self._folder.config.stat().st_mtime)
        return min(times, default=time.time())

    def _child(self, step: str) -> StoredRun:
        if step in self._children:
            self._children[step].reload()
        else:
            store = self._store
            tags = {"mlflow.parentRunId": self._parent.id, "snakelm.step": step}
            start_time = self._outlines[step].attempts[0].start["time"]
            with store.creation_lock:
                child = store.find_run(tags) or store.create_run(step, start_time, tags)
            self._children[step] = child
        return self._children[step]

    def _send_step(self, step: str, status: str) -> None:
        child = self._child(step)
        attempts = self._outlines[step].attempts
        attempt = attempts[-1]
        _log_settings(child, attempts)
        if step == "pretrain":
            _log_settings(self._parent, attempts)
            for run, curves in ((self._parent, MAIN_CURVES), (child, ALL_CURVES)):
                if run.id not in self._curves:
                    self._curves[run.id] = CurveSender(self._folder.events(step), run, curves)
                self._curves[run.id].send(attempt.last_time)
        end = attempt.end or {}
        child.set_tags({"attempts": len(attempts), "error": end.get("error")})
        if status != "RUNNING":
            metrics = end.get("metrics", {}) | {
                "duration_seconds": attempt.seconds,
                "total_duration_seconds": sum(a.seconds for a in attempts),
            }
            if step == "pretrain":  # a closing figure would land at step 0 of its curve
                metrics = {key: metrics[key] for key in metrics.keys() - ALL_CURVES}
            _log_figures(child, metrics, attempt.last_time)
        child.set_status(status, attempt.last_time)

    def _send_report(self, attempt: Attempt) -> None:
        folder, parent, reported_at = self._folder, self._parent, attempt.last_time
        if parent.tag(_REPORTED) == str(reported_at):
            return
        if not (folder.report.exists() and folder.metrics.exists()):
            # A sweep's job has no page. Its figures are in its last event.
            _log_figures(parent, (attempt.end or {}).get("metrics", {}), reported_at)
            return
        results = orjson.loads(folder.metrics.read_bytes())
        if results["mode"] == "rehearsal":  # which has a run of its own
            return
        stored_metrics, stored_tags = parent.names()
        _log_figures(parent, report_figures(results, stored_metrics), reported_at)
        for key, values in report_curves(results).items():
            news = sorted(values.items() - parent.history(key).items())
            parent.log_points(Point(key, value, reported_at, step) for step, value in news)
        parent.log_files([folder.report, folder.metrics])
        child = self._children["report"]
        child.log_files([folder.report, folder.metrics, folder.metrics_table, folder.steps_table])
        if folder.results:
            child.log_files([folder.results.report, folder.results.metrics_table], "comparison")
        parent.set_tags(report_tags(results, stored_tags) | {_REPORTED: reported_at})

    def _send_rehearsal(self, attempt: Attempt) -> None:
        if not attempt.end or attempt.end["status"] != "finished":
            return
        store, folder, began = self._store, self._folder, attempt.start["time"]
        name, identity = f"{folder.name} (rehearsal)", {"snakelm.rehearsal": repr(began)}
        with store.creation_lock:
            run = store.find_run(identity) or store.create_run(name, began, identity)
        if run.tag("folder"):  # which is set last
            return
        _log_settings(run, [attempt])
        _log_figures(run, attempt.end["metrics"], attempt.last_time)
        if holds_rehearsal(folder):  # the real run may have replaced the files by now
            run.log_files([folder.report, folder.metrics, folder.metrics_table])
        run.set_status("FINISHED", attempt.last_time)
        run.set_tags({"folder": folder.root.resolve()})


def _steps_with_events(folder: RunFolder) -> set[str]:
    """Any step that writes events is tracked, so a new one needs no entry here."""
    return {path.stem for path in folder.events(_REHEARSAL).parent.glob("*.jsonl")} - {_REHEARSAL}


def has_events(folder: RunFolder) -> bool:
    return bool(_steps_with_events(folder)) or folder.events(_REHEARSAL).exists()


def has_really_begun(folder: RunFolder) -> bool:
    """Data that other runs prepared must not make a run that was only rehearsed look begun."""
    is_set_up = folder.config.exists() and not holds_rehearsal(folder)
    return is_set_up or bool(_steps_with_events(folder))


def _log_settings(run: StoredRun, attempts: list[Attempt]) -> None:
    """The latest attempt's. A tag that only earlier ones had is removed."""
    tags = [each.start["tags"] | (each.end or {}).get("tags", {}) for each in attempts]
    run.set_params(attempts[-1].start["params"])
    run.set_tags({key: None for earlier in tags for key in earlier} | tags[-1])


def _log_figures(run: StoredRun, figures: dict[str, Any], at: float) -> None:
    """A metric cannot be removed, so one that has lost its value is covered with NaN."""
    run.log_points(
        Point(key, math.nan if value is None else value, at)
        for key, value in figures.items()
        if isinstance(value, int | float) or (value is None and run.has_metric(key))
    )


def _began(attempts: list[Attempt]) -> float:
    """When training began. Starting from nothing with another model is a new beginning."""
    began = attempts[0].start["time"]
    for before, after in pairwise(attempt.start for attempt in attempts):
        if not after["tags"].get("resumed_from") and after["params"] != before["params"]:
            began = after["time"]
    return began


def _status(attempt: Attempt, killed_after_seconds: float | None) -> str:
    if attempt.end:
        return _STATUS[attempt.end["status"]]
    silent_seconds = max(0, time.time() - attempt.last_time)  # a node's clock may be ahead
    killed = killed_after_seconds is not None and silent_seconds >= killed_after_seconds
    return "KILLED" if killed else "RUNNING"


def _digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:20]
