"""What the ranks measure about their own steps. docs/measuring.md defines each figure."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist

from snakelm.launch.ranks import host_name
from snakelm.models.architecture import Example
from snakelm.parallel.clock import PARTS, Part
from snakelm.parallel.device import peak_memory, synchronize
from snakelm.parallel.stages import rank_flops
from snakelm.train.trainer import ReadSamples, Trainer


@dataclass(frozen=True)
class Lap:
    """One step on one rank."""

    seconds: float  # by the wall clock, which knows nothing of the parts
    padding_share: float
    core_wait_seconds: float  # NaN where the kernel does not say
    parts: dict[Part, float]

    @property
    def busy_seconds(self) -> float:
        return self.seconds - self.parts["communication"] - self.parts["pipeline_idle"]

    def as_row(self) -> list[float]:
        return [self.seconds, self.padding_share, self.core_wait_seconds, *self.parts.values()]

    @classmethod
    def from_row(cls, row: list[float]) -> "Lap":
        return cls(row[0], row[1], row[2], dict(zip(PARTS, row[3:], strict=True)))


def summarise_laps(laps: list[Lap]) -> dict[str, Any]:
    """The fields of a step's event, from every rank's lap."""
    padding = fmean([lap.padding_share for lap in laps])
    return {
        "parts": {part: round(fmean([lap.parts[part] for lap in laps]), 7) for part in PARTS},
        "rank_seconds": [round(lap.busy_seconds, 6) for lap in laps],
        "core_wait_seconds": round(fmean([lap.core_wait_seconds for lap in laps]), 6),
        **({"padding_share": round(padding, 4)} if padding else {}),
    }


def _core_wait_seconds() -> float:
    """How long this thread has stood in Linux's run queue. It shows even a steady neighbour."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return math.nan


class Meter:
    """Each lap begins where the last ended, so the loop's own bookkeeping is part of a step."""

    def __init__(self, trainer: Trainer) -> None:
        self._run, self._mesh, self._clock = trainer.run, trainer.mesh, trainer.mesh.clock
        self._architecture = trainer.model.architecture
        self._padding: list[float] = []
        self._began = self._waited = 0.0

    def counting_padding(self, read: ReadSamples) -> ReadSamples:
        def counting(positions: range) -> Example:
            examples = read(positions)
            self._padding.append(self._architecture.padding_share(examples))
            return examples

        return counting

    def resume(self) -> None:
        if not self._clock.running:
            self._began, self._waited = time.perf_counter(), _core_wait_seconds()
            self._clock.start()

    def pause(self) -> None:
        """Before whatever is no part of a step."""
        if self._clock.running:
            self._clock.stop()

    def lap(self) -> Lap:
        synchronize(self._mesh.device)
        ended, waited, parts = time.perf_counter(), _core_wait_seconds(), self._clock.stop()
        lap = Lap(ended - self._began, fmean(self._padding), waited - self._waited, parts)
        self._began, self._waited, self._padding = ended, waited, []
        self._clock.start()
        return lap

    def basis(self) -> dict[str, Any]:
        """What the report needs to make sense of the laps. Every rank must call it."""
        architecture, layout = self._architecture, self._mesh.layout
        hosts = dist.PrefixStore("hosts", self._mesh.store)
        hosts.set(str(self._mesh.rank), host_name())
        self._mesh.barrier()
        if self._mesh.rank:
            return {}
        recompute = self._run.train.recompute
        return {
            "flops_per_sample_causal": architecture.flops_per_sample_causal,
            "flops_per_sample_6n": architecture.flops_per_sample_6n,
            "hardware_flops_per_sample": architecture.hardware_flops_per_sample(recompute),
            "tokens_per_sample": architecture.tokens_per_sample,
            "stage_flops": rank_flops(architecture, layout),
            "rank_hosts": [hosts.get(str(rank)).decode() for rank in range(layout.ranks)],
        }

    def memory(self) -> dict[str, list[int]]:
        """Each rank's peak so far, and what its device or host has. Every rank must call it."""
        peaks, totals = zip(*self._mesh.table(peak_memory(self._mesh.device)), strict=True)
        return {"peak_bytes": list(map(int, peaks)), "total_bytes": list(map(int, totals))}
