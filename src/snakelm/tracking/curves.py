"""Training curves in MLflow: each step once, however often it was run or sent."""

import math
from collections.abc import Collection
from pathlib import Path

from snakelm.core.events import Event, EventTail
from snakelm.hardware.monitor import FIGURES
from snakelm.tracking.store import POINTS_PER_BATCH, Point, StoredRun

SCORES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
ROUTING = ("balance_loss", "max_expert_load", "max_rank_load")
# Event fields and the metrics they become. The first of each stands for the whole event.
_METRICS = {
    "step": {
        name: name
        for name in (
            "loss",
            "lr",
            "grad_norm",
            "samples_per_second",
            "data_seconds",
            "compute_seconds",
            "loss_scale",
            "skipped",
            *ROUTING,
        )
    },
    "validation": {name: name for name in ("val_loss", *SCORES)},
    "checkpoint": {"seconds": "checkpoint_seconds"},
    "devices": {name: f"device_{name}" for name in FIGURES},
}
ALL_CURVES = frozenset(name for names in _METRICS.values() for name in names.values())
MAIN_CURVES = frozenset({"loss", "val_loss", "samples_per_second", *SCORES, *ROUTING})
# A step repeated on another layout differs by rounding, which is no news.
_SAME_WITHIN = 1e-3
_SENT_UNTIL = "snakelm.curves_until"


class CurveSender:
    """Sends the curves named in `metrics` from an event file to one run."""

    def __init__(self, path: Path, run: StoredRun, metrics: Collection[str]) -> None:
        self._tail = EventTail(path)
        self._run = run
        self._metrics = metrics
        self._stored: dict[str, dict[int, float]] = {}

    def send(self, last_time: float) -> None:
        """Catch up. `last_time`, that of the file's newest event, spares a finished run."""
        if self._run.tag(_SENT_UNTIL) == str(last_time):
            return
        self._tail.rewind_if_rewritten()
        batch: list[Point] = []
        for event in self._tail.read():
            points = self._new_points(event)
            if len(batch) + len(points) > POINTS_PER_BATCH:
                self._run.log_points(batch)
                batch = []
            batch += points
        self._run.log_points(batch)
        self._run.set_tags({_SENT_UNTIL: last_time})

    def _new_points(self, event: Event) -> list[Point]:
        names = _METRICS.get(event["event"], {})
        step = event.get("step") or event.get("after_step") or 0
        event = event | (event.get("scores") or {})
        points = [
            Point(name, math.nan if event[field] is None else event[field], event["time"], step)
            for field, name in names.items()
            if field in event and name in self._metrics
        ]
        if event["event"] == "devices":  # no two readings agree, so a step keeps its first
            return [point for point in points if self._note_if_new(point, revise=False)]
        return points if points and self._note_if_new(points[0]) else []

    def _note_if_new(self, point: Point, revise: bool = True) -> bool:
        # The store is asked, and no local file, so there is no state to lose.
        if point.key not in self._stored:
            self._stored[point.key] = self._run.history(point.key)
        values = self._stored[point.key]
        if point.step in values and (not revise or _same(values[point.step], point.value)):
            return False
        values[point.step] = point.value
        return True


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME_WITHIN) or (math.isnan(a) and math.isnan(b))
