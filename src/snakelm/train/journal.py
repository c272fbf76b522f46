"""What rank 0 tells the world: pretrain's event file, and a progress line."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from snakelm.console import progress_console, say
from snakelm.files import atomic_file
from snakelm.perf.monitor import DeviceMonitor
from snakelm.tracking.events import StepLog, encode_event, log_step, read_events
from snakelm.train.trainer import StepResult

WARMUP_STEPS = 2  # of each attempt: they allocate memory and load kernels
LOG_PERIOD_SECONDS = 10  # between progress lines, where they cannot be redrawn


class Journal:
    """Without a `log`, as on the other ranks, it stays silent."""

    def __init__(
        self,
        log: StepLog | None = None,
        steps: int = 0,
        batch_size: int = 0,
        monitor: DeviceMonitor | None = None,
    ) -> None:
        self._log, self._steps, self._batch_size, self._monitor = log, steps, batch_size, monitor
        self._recent_seconds: deque[float] = deque(maxlen=20)
        self._printed_at, self._opened_at = -float("inf"), time.monotonic()

    @property
    def seconds(self) -> float:
        """Since the attempt's `start` event."""
        return time.monotonic() - self._opened_at

    def step(
        self,
        step: int,
        result: StepResult,
        data_seconds: float,
        compute_seconds: float,
        **measured: Any,
    ) -> None:
        if self._log is None:
            return
        seconds = data_seconds + compute_seconds
        self._log.emit(
            "step",
            step=step,
            loss=result.loss,
            lr=result.lr,
            grad_norm=result.grad_norm,
            samples_per_second=self._batch_size / seconds,
            data_seconds=data_seconds,
            compute_seconds=compute_seconds,
            warmup=len(self._recent_seconds) < WARMUP_STEPS,
            **({"loss_scale": result.loss_scale} if result.loss_scale else {}),
            **({"skipped": True} if result.skipped else {}),
            **measured,
        )
        if self._monitor and (usage := self._monitor.take()):
            self._log.emit("devices", after_step=step, **usage)
        self._recent_seconds.append(seconds)
        self._show_progress(step, result)

    def _show_progress(self, step: int, result: StepResult) -> None:
        seconds = sum(self._recent_seconds) / len(self._recent_seconds)
        line = (
            f"step {step}/{self._steps}  loss {result.loss:.4f}  "
            f"{self._batch_size / seconds:.2f} samples/s  "
            f"ETA {timedelta(seconds=round(seconds * (self._steps - step)))}"
            + ("  (skipped: gradients not finite)" if result.skipped else "")
        )
        if progress_console().is_terminal and step < self._steps:
            _redraw(line)
        elif step == self._steps or time.monotonic() > self._printed_at + LOG_PERIOD_SECONDS:
            self.say(line)
            self._printed_at = time.monotonic()

    def say(self, message: str) -> None:
        if self._log:
            _redraw("")
            say(message)

    def notice(self, message: str) -> None:
        """Something that the report should show too."""
        self.say(message)
        self.emit("notice", message=message)

    def emit(self, event: str, **fields: Any) -> None:
        if self._log:
            self._log.emit(event, **fields)

    def conclude(self, status: str, **metrics: float | None) -> None:
        if self._log:
            self._log.status = status
            self._log.metrics.update({k: v for k, v in metrics.items() if v is not None})


def _redraw(line: str) -> None:
    if progress_console().is_terminal:
        print(f"\x1b[K{line}", end="\r", file=progress_console().file, flush=True)


@contextmanager
def open_journal(
    path: Path, params: Mapping[str, Any], tags: Mapping[str, Any]
) -> Iterator[Journal]:
    _mark_lost_steps(path, tags["resumed_from"])
    with log_step(path, params, tags) as log, DeviceMonitor() as monitor:
        yield Journal(log, tags["train.steps"], tags["global_batch_size"], monitor)


def _mark_lost_steps(path: Path, saved_step: int) -> None:
    """Steps after the checkpoint are about to be taken again, and each must appear once."""
    events = read_events(path)
    marked = [
        {"version": event["version"], "time": event["time"], "event": "lost", "was": event}
        if (event.get("step") or event.get("after_step") or 0) > saved_step
        else event
        for event in events
    ]
    if marked != events:
        with atomic_file(path) as scratch:
            scratch.write_bytes(b"".join(map(encode_event, marked)))
