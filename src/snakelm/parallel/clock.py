"""A stopwatch that says which part of a step a rank's device spent its time in."""

import time
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import Any, Literal, get_args

import torch

Part = Literal["data", "compute", "communication", "pipeline_idle", "optimizer"]
PARTS: tuple[Part, ...] = get_args(Part)


class StepClock:
    """Time goes to the innermost open span, or to none. A clock that is not started does nothing.

    An accelerator's marks are events in its compute stream, which the host does not wait for. So
    communication that overlaps with compute costs nothing, and only the wait for it is counted.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._events: list[torch.cuda.Event] = []  # made once, and recorded again in each step
        self._marks: list[tuple[Any, Part | None]] = []  # each with the part that it begins
        self._open: list[Part] = []
        self._spans = {part: _Span(self, part) for part in PARTS}
        self.running = False

    def start(self) -> None:
        if self._device and self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)
        self._marks, self._open, self.running = [], [], True

    def stop(self) -> dict[Part, float]:
        """The seconds in each part since the start. It waits for the device."""
        self.running = False
        seconds = dict.fromkeys(PARTS, 0.0)
        if self._stream is not None:
            self._stream.synchronize()
        for (begin, part), (end, _) in pairwise(self._marks):
            if part:
                seconds[part] += end - begin if self._stream is None else _between(begin, end)
        return seconds

    def span(self, part: Part) -> "_Span":
        return self._spans[part]

    def enter(self, part: Part) -> None:
        if self.running:
            self._open.append(part)
            self._mark()

    def leave(self) -> None:
        if self.running:
            self._open.pop()
            self._mark()

    def time_method(
        self, owner: object, name: str, part: Part, when: Callable[[], bool] = lambda: True
    ) -> None:
        """Make a span of each call to one object's method."""
        method = getattr(owner, name)

        @wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not when():
                return method(*args, **kwargs)
            with self.span(part):
                return method(*args, **kwargs)

        setattr(owner, name, timed)

    def _mark(self) -> None:
        self._marks.append((self._now(), self._open[-1] if self._open else None))

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        if len(self._events) == len(self._marks):
            self._events.append(torch.cuda.Event(enable_timing=True))
        event = self._events[len(self._marks)]
        event.record(self._stream)
        return event


def _between(begin: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return begin.elapsed_time(end) / 1000


class _Span:
    def __init__(self, clock: StepClock, part: Part) -> None:
        self._clock, self._part = clock, part

    def __enter__(self) -> None:
        self._clock.enter(self._part)

    def __exit__(self, *error: object) -> None:
        self._clock.leave()
