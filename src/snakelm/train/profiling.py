"""Measurements between steps: the bare model's forward passes, and a profiler trace on request."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import numpy as np
import torch
from torch.profiler import profile

from snakelm.config import RunFolder
from snakelm.config.measure import MeasureConfig
from snakelm.core.files import atomic_file
from snakelm.hardware.mfu import is_contradicted
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.runners import MicroBatch
from snakelm.train.trainer import Trainer

PASSES = 3
MOST_PROBES = 3  # in an attempt
_RECENT_STEPS = 4


class ProbeSchedule:
    """After the warm-up, and again if the steps contradict the result, as after a busy moment.

    Every rank must be told the same times, so that all probe together.
    """

    def __init__(self, first_step: int | None, micro_batches: int) -> None:
        self.due_after = first_step  # None while no probe is wanted
        self._micro_batches = micro_batches
        self._probes: list[float] = []
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)

    def note_probe(self, forward_seconds: float) -> None:
        self.due_after = None
        self._probes.append(forward_seconds)
        self._steps.clear()

    def note_step(self, step: int, seconds: float) -> None:
        """A repeat follows the next step, whose vote on stopping can then allow for it."""
        if self.due_after is None and 0 < len(self._probes) < MOST_PROBES:
            self._steps.append(seconds)
            if is_contradicted(min(self._probes), self._micro_batches, fmean(self._steps)):
                self.due_after = step + 1


def probe_model(trainer: Trainer, like: MicroBatch, tick: Callable[[], None]) -> float:
    """The slowest rank's seconds in its own layers, for one micro-batch. Every rank must call it.

    There are no gradients and no dropout. Waiting for other ranks is left out, and it
    is NaN if a clock cannot tell that apart. No weight, gradient or random state is touched.
    """
    mesh = trainer.mesh
    # A pipeline's schedule takes a whole step's micro-batches or none.
    count = trainer.run.micro_batches if mesh.layout.pipeline > 1 else 1
    batches = [_fully_labelled(like)] * count
    passes = []
    for _ in range(PASSES):
        tick()
        mesh.barrier()
        mesh.clock.start()
        trainer.model.evaluate(batches)
        passes.append(mesh.clock.stop()["compute"] / count)
    return float(np.max(mesh.gather(median(passes))))


def _fully_labelled(like: MicroBatch) -> MicroBatch:
    """With a label throughout. Its tokens stay, or a router would send all to the same experts."""
    return MicroBatch(like.tokens, torch.zeros_like(like.labels), None, like.extras)


class Tracer:
    """Every rank makes each call, and those in `measure.trace_ranks` record."""

    def __init__(self, config: MeasureConfig, folder: RunFolder, mesh: Mesh) -> None:
        self._folder, self._mesh = folder, mesh
        self._ranks = sorted({rank for rank in config.trace_ranks if rank < mesh.layout.ranks})
        self.absent_ranks = sorted(set(config.trace_ranks) - set(self._ranks))
        self._count = config.trace_steps if self._ranks else 0
        self._profile: profile | None = None
        self.steps = range(0)  # that it is recording

    def begin(self, first_step: int) -> None:
        self.steps = range(first_step, first_step + self._count)
        if self.steps and self._mesh.rank in self._ranks:
            self._profile = profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def end(self, last_step: int) -> list[str]:
        """Write the traces, and return their paths within the run's folder."""
        steps = f"steps-{self.steps.start}-{last_step}"
        paths = {rank: Path("traces", f"{steps}-rank-{rank}.json") for rank in self._ranks}
        if self._profile:
            self._profile.stop()
            with atomic_file(self._folder.root / paths[self._mesh.rank]) as scratch:
                self._profile.export_chrome_trace(str(scratch))
        self._profile, self.steps = None, range(0)
        self._mesh.barrier()
        return list(map(str, paths.values()))
