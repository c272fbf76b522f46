"""Reading the next step's samples while the device works on this one's."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from snakelm.models.architecture import Example
from snakelm.train.trainer import ReadSamples

PREFETCHING_DEVICES = ("cuda",)  # a CPU has no core to spare for it


class Prefetcher:
    """Stands in for `read`. An error in reading is raised when those samples are asked for."""

    def __init__(self, read: ReadSamples) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "prefetch")  # one, as a sample order keeps state
        self._expected: dict[range, Future[Example]] = {}

    def expect(self, positions: Iterable[range]) -> None:
        self._expected = {each: self._thread.submit(self._read, each) for each in positions}

    def __call__(self, positions: range) -> Example:
        reading = self._expected.pop(positions, None) or self._thread.submit(self._read, positions)
        return reading.result()
