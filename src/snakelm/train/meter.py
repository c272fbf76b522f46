"""What the ranks measure about their own steps. See docs/reference/measuring.md."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch.distributed as dist

from snakelm.core.ranks import current_rank, host_name
from snakelm.hardware.device import peak_memory, synchronize
from snakelm.hardware.monitor import FIGURES, DeviceMonitor, Usage, UsageCollector, combine
from snakelm.models.architecture import Example
from snakelm.parallel.clock import PARTS, Part
from snakelm.parallel.stages import rank_flops, rank_layers
from snakelm.train.trainer import ReadSamples, Trainer


@dataclass(frozen=True)
class Lap:
    """One step on one rank."""

    seconds: float  # by the wall clock, which knows nothing of the parts
    padding_share: float
    core_wait_seconds: float  # NaN where the kernel does not say
    parts: dict[Part, float]
    usage: Usage  # of the devices that this rank watches. Most laps have none

    @property
    def busy_seconds(self) -> float:
        return self.seconds - self.parts["communication"] - self.parts["pipeline_idle"]

    def as_row(self) -> list[float]:
        own = [self.seconds, self.padding_share, self.core_wait_seconds]
        return [*own, *self.parts.values(), *(self.usage.get(name, math.nan) for name in FIGURES)]

    @classmethod
    def from_row(cls, row: list[float]) -> "Lap":
        named: dict[Any, float] = dict(zip((*PARTS, *FIGURES), row[3:], strict=True))
        usage = {name: named[name] for name in FIGURES if not math.isnan(named[name])}
        return cls(row[0], row[1], row[2], {part: named[part] for part in PARTS}, usage)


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
        self._monitor, self._collector = DeviceMonitor(), UsageCollector()
        self._host_names = dist.PrefixStore("hosts", self._mesh.store)
        self._host_names.set(str(self._mesh.rank), host_name())

    @cached_property
    def _hosts(self) -> list[str]:
        return [self._host_names.get(str(rank)).decode() for rank in range(self._mesh.layout.ranks)]

    def __enter__(self) -> None:
        """A node's first rank watches all its devices, unless each rank sees only its own."""
        device = self._mesh.device
        if (device.index if device.type == "cuda" else current_rank().local_index) == 0:
            self._monitor.start()

    def __exit__(self, *error: object) -> None:
        self._monitor.stop()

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
        padding, usage = fmean(self._padding), self._monitor.take()
        lap = Lap(ended - self._began, padding, waited - self._waited, parts, usage)
        self._began, self._waited, self._padding = ended, waited, []
        self._clock.start()
        return lap

    def summarise(self, laps: list[Lap]) -> dict[str, Any]:
        """For the journal's `step`, from every rank's lap. Only rank 0 calls it."""
        padding = fmean([lap.padding_share for lap in laps])
        slowest = max(range(len(laps)), key=lambda rank: laps[rank].busy_seconds)
        by_host: dict[str, list[Usage]] = {}
        for rank, usage in sorted(self._collector.add([lap.usage for lap in laps]).items()):
            by_host.setdefault(self._hosts[rank], []).append(usage)
        return {
            "parts": {part: round(fmean([lap.parts[part] for lap in laps]), 7) for part in PARTS},
            "rank_seconds": [round(lap.busy_seconds, 6) for lap in laps],
            **({"slowest_rank": slowest, "slowest_host": self._hosts[slowest]} if laps[1:] else {}),
            "core_wait_seconds": round(fmean([lap.core_wait_seconds for lap in laps]), 6),
            **({"padding_share": round(padding, 4)} if padding else {}),
            "usage": {host: combine(usages) for host, usages in by_host.items()},
        }

    def basis(self) -> dict[str, Any]:
        """What the report needs to make sense of the laps. Every rank must call it."""
        architecture, layout = self._architecture, self._mesh.layout
        self._mesh.barrier()
        if self._mesh.rank:
            return {}
        recompute = self._run.train.recompute
        basis: dict[str, Any] = {
            "active_parameters": architecture.active_parameters,
            "flops_per_sample_causal": architecture.flops_per_sample_causal,
            "flops_per_sample_6n": architecture.flops_per_sample_6n,
            "hardware_flops_per_sample": architecture.hardware_flops_per_sample(recompute),
            "tokens_per_sample": architecture.tokens_per_sample,
            "stage_flops": rank_flops(architecture, layout),
            "rank_hosts": self._hosts,
        }
        if experts := next(iter(architecture.spec.experts.values()), None):
            # Of the routed experts of one layer, and counted as `stage_flops` are.
            flops = experts.per_token * experts.expert.flops(architecture.config.seq_length)
            stages = rank_layers(architecture, layout)
            routed = [[n for n in layers if n in architecture.spec.experts] for layers in stages]
            basis |= {"expert_flops": flops, "stage_expert_layers": routed}
        return basis

    def memory(self) -> dict[str, list[int]]:
        """Each rank's peak so far, and what its device or host has. Every rank must call it."""
        peaks, totals = zip(*self._mesh.table(peak_memory(self._mesh.device)), strict=True)
        return {"peak_bytes": list(map(int, peaks)), "total_bytes": list(map(int, totals))}
