"""What rank 0 tells the world: pretrain's event file, and messages."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snakelm.core.console import Kind, say
from snakelm.core.events import StepLog, encode_event, log_step, read_events
from snakelm.core.files import atomic_file
from snakelm.hardware.monitor import Usage, combine
from snakelm.train.trainer import StepResult

WARMUP_STEPS = 2  # of each attempt: they allocate memory and load kernels


class Journal:
    """Without a `log`, as on the other ranks, it stays silent."""

    def __init__(self, log: StepLog | None = None, batch_size: int = 0) -> None:
        self._log, self._batch_size = log, batch_size
        self._steps_taken, self._opened_at = 0, time.monotonic()
        self._remarks: list[str] = []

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
        usage: Mapping[str, Usage] | None = None,  # by host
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
            warmup=self._steps_taken < WARMUP_STEPS,
            **({"loss_scale": result.loss_scale} if result.loss_scale else {}),
            **({"skipped": True} if result.skipped else {}),
            **result.routing,
            **measured,
        )
        if usage:
            self._log.emit("devices", after_step=step, **combine(usage.values()), hosts=usage)
        self._steps_taken += 1

    def say(self, message: str, kind: Kind = "notice") -> None:
        if self._log:
            say(message, kind)

    def remark(self, words: str) -> None:
        """What happens between two steps shares a line, which `say_remarks` prints."""
        self._remarks.append(words)

    def say_remarks(self, step: int) -> None:
        if self._remarks:
            self.say("  ".join([f"step {step}", *self._remarks]), "training")
            self._remarks.clear()

    def notice(self, message: str, **fields: int) -> None:
        """Something that the report should show too. One with a `step` is lost with that step."""
        self.say(message)
        self.emit("notice", message=message, **fields)

    def emit(self, event: str, **fields: Any) -> None:
        if self._log:
            self._log.emit(event, **fields)

    def conclude(self, status: str, **metrics: float | None) -> None:
        if self._log:
            self._log.status = status
            self._log.metrics.update({k: v for k, v in metrics.items() if v is not None})


@contextmanager
def open_journal(
    path: Path, params: Mapping[str, Any], tags: Mapping[str, Any]
) -> Iterator[Journal]:
    _mark_lost_steps(path, tags["resumed_from"])
    with log_step(path, params, tags) as log:
        yield Journal(log, tags["global_batch_size"])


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
