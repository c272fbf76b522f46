"""Watching this node's devices while they train."""

import subprocess
import threading
from collections import deque
from contextlib import suppress
from statistics import fmean

from snakelm.launch.ranks import current_rank
from snakelm.perf.smi import Reading, Tool, find_tools

PERIOD_SECONDS = 10.0
_MOST_SAMPLES = 360


class DeviceMonitor:
    """Samples in a thread that nothing waits for, so a tool that hangs costs only its readings."""

    def __init__(self) -> None:
        self._samples: deque[list[Reading]] = deque(maxlen=_MOST_SAMPLES)
        self._stopping = threading.Event()

    def __enter__(self) -> "DeviceMonitor":
        with suppress(RuntimeError):  # a limit on the number of threads
            threading.Thread(target=self._watch, name="device-monitor", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()

    def take(self) -> dict[str, float]:
        """Since the last call: the most memory on any device, and the mean of the other figures."""
        series: dict[str, list[float]] = {}
        while self._samples:
            for reading in self._samples.popleft():
                for name, value in reading.figures.items():
                    series.setdefault(name, []).append(value)
        return {
            name: round(max(values) if name.startswith("memory") else fmean(values), 2)
            for name, values in series.items()
        }

    def _watch(self) -> None:
        tools = find_tools()
        while tools and not self._stopping.is_set():
            self._samples.append(_first_answer(tools))
            self._stopping.wait(PERIOD_SECONDS)


def _first_answer(tools: list[Tool]) -> list[Reading]:
    for tool in tools:
        with suppress(OSError, subprocess.SubprocessError):
            if readings := tool.read(current_rank().local_count):
                return readings
    return []
