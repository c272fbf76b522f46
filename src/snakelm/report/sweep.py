"""A sweep's table, with FlagPerf's columns and the scaling efficiency."""

from typing import Literal

from pydantic import BaseModel

from snakelm.config import Precision, RunConfig, RunFolder


class SweepRow(BaseModel):
    """One job. Its figures are null unless it was measured."""

    name: str  # of its folder in sweep/
    layout: str  # nodes x devices
    devices: int  # on all nodes together
    micro_batch_size: int
    global_batch_size: int
    status: Literal["measured", "out of memory", "not run"]
    problem: str | None = None  # why figures are missing, or cannot be right
    device_name: str | None = None
    precision: Precision | None = None
    timed_steps: int | None = None
    e2e_time: float | None = None
    p_whole: float | None = None
    p_train: float | None = None
    p_core: float | None = None
    mfu: float | None = None
    peak_flops: float | None = None  # of one of the `devices`
    peak_source: str | None = None
    memory_bytes: int | None = None  # the most that any rank held
    baseline: str | None = None  # the row with the fewest devices, at the same batch size
    speedup: float | None = None  # p_core over the baseline's
    scaling_efficiency: float | None = None  # the same, for each device


class SweepMetrics(BaseModel):
    rows: list[SweepRow]
    notes: list[str] = []  # what a reader must know to judge the table


def read_sweep(folder: RunFolder, run: RunConfig) -> SweepMetrics | None:
    """None if the run has no sweep."""
    return None
