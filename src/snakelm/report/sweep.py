"""A sweep's table, with FlagPerf's columns and the scaling efficiency."""

import json
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from snakelm.config import Precision, RunConfig, RunFolder
from snakelm.config.points import Point, sweep_points
from snakelm.core.errors import UserError
from snakelm.core.records import Record
from snakelm.data.store import corpus_signature, tokenizer_signature
from snakelm.hardware.mfu import (
    Hardware,
    Peak,
    basis_problem,
    find_peak,
    measured_peak,
    utilisation,
)
from snakelm.report.history import History, Throughput, read_history
from snakelm.train.job import EARLIER_SETTINGS

_TIMED_KEYS = {"steps", "global_batch_size", "micro_batch_size"}
_TIMED_KEYS |= {"device", "precision", "attention", "recompute"}
_SHARED_CORES = (
    "On a CPU, the ranks of a host share the cores that one rank has to itself. More ranks bring "
    "no more hardware, so an efficiency of 1 / ranks is no loss, and MFU is the fairer measure."
)


class SweepRow(BaseModel):
    """One job. Its figures are null unless it was measured."""

    name: str  # of its folder in sweep/
    layout: str  # nodes x devices
    devices: int  # on all nodes together
    micro_batch_size: int
    global_batch_size: int
    status: Literal["measured", "out of memory", "not run"]
    problem: str | None = None  # why figures are missing, or cannot be right
    cpu_hosts: int | None = None  # the hosts whose cores the ranks share, if they ran on CPUs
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


class SweepTable(SweepMetrics, Record):
    """sweep.json."""


class PointOutcome(Record):
    """sweep/POINT/point.json: the job came to an end. Its times are in its events."""

    settings: dict[str, Any]
    flops_per_sample: int = 0
    ceiling_flops: float | None = None  # measured, where the device table has no peak
    out_of_memory: str | None = None  # the line of the log that says so
    obstacle: str | None = None  # why the machines at hand could not take the job


def point_settings(run: RunConfig) -> dict[str, Any]:
    """What a point's speed depends on. Its run may change in any other way."""
    parallel = run.parallel.model_dump(exclude={"timeout_seconds", "io_timeout_seconds"})
    settings = {
        **{f"model.{key}": value for key, value in run.model.model_dump().items()},
        **{f"train.{key}": getattr(run.train, key) for key in sorted(_TIMED_KEYS)},
        **{f"parallel.{key}": value for key, value in parallel.items()},
        "data": corpus_signature(run.data),
        "tokenizer": tokenizer_signature(run.tokenizer),
    }
    return json.loads(json.dumps(settings))


def current_outcome(folder: RunFolder, point: Point) -> PointOutcome | None:
    """None if there is none for these settings.

    A key that the record lacks is no change, unless its earlier value is known.
    """
    with suppress(UserError):
        outcome = PointOutcome.read(point.folder(folder).outcome)
        settings, recorded = point_settings(point.run), EARLIER_SETTINGS | outcome.settings
        if all(recorded.get(key, value) == value for key, value in settings.items()):
            return outcome
    return None


def read_sweep(folder: RunFolder, run: RunConfig) -> SweepMetrics | None:
    """None if the run has no sweep."""
    points = sweep_points(run)
    if not points:
        return None
    jobs = [_Job.read(folder, point) for point in points]
    rows = [_row(job, jobs) for job in jobs]
    for row in rows:
        _add_scaling(row, rows)
    used = [job.speed.setup.hardware for job in jobs if job.speed]
    notes = []
    if any((each.cpu_hosts or each.ranks) < each.ranks for each in used):
        notes.append(_SHARED_CORES)
    if len(set(map(_kind, used))) > 1:
        notes.append("The jobs differ in device or precision. Each is compared only with its like.")
    return SweepMetrics(rows=rows, notes=notes)


class _Job(NamedTuple):
    point: Point
    outcome: PointOutcome | None
    history: History
    speed: Throughput | None  # None unless it ran to its end

    @classmethod
    def read(cls, folder: RunFolder, point: Point) -> "_Job":
        outcome = current_outcome(folder, point)
        history = History()
        if outcome and not (outcome.out_of_memory or outcome.obstacle):
            history = read_history(point.folder(folder).events("pretrain"))
        return cls(point, outcome, history, history.throughput())


def _row(job: _Job, jobs: list[_Job]) -> SweepRow:
    point, outcome, history, speed = job
    ranks, hosts = point.run.parallel.ranks, speed.setup.hosts if speed else 1
    nodes, devices = point.shape or (hosts, ranks // hosts)
    asked: dict[str, Any] = {
        "name": point.name,
        "layout": f"{nodes}x{devices}",
        "devices": ranks,
        "micro_batch_size": point.run.micro_batch_size,
        "global_batch_size": point.run.train.global_batch_size,
    }
    if outcome and outcome.out_of_memory:
        return SweepRow(**asked, status="out of memory", problem=outcome.out_of_memory)
    if outcome and outcome.obstacle:
        return SweepRow(**asked, status="not run", problem=outcome.obstacle)
    if not (outcome and speed):
        return SweepRow(**asked, status="not run", problem="It has not run with these settings.")
    hardware, memory = speed.setup.hardware, history.memory()
    peak = find_peak(hardware) or _best_ceiling(hardware, jobs)
    mfu = utilisation(outcome.flops_per_sample, speed.p_core, ranks, peak) if peak else None
    return SweepRow(
        **asked,
        status="measured",
        problem=basis_problem(hardware, mfu),
        cpu_hosts=hardware.cpu_hosts,
        device_name=hardware.device_name,
        precision=hardware.precision,
        timed_steps=speed.timed_steps,
        e2e_time=history.e2e_time,
        p_whole=speed.p_whole,
        p_train=speed.p_train,
        p_core=speed.p_core,
        mfu=mfu,
        peak_flops=peak.flops_per_rank if peak else None,
        peak_source=peak.source if peak else None,
        memory_bytes=max(memory.rank_bytes) if memory else None,
    )


def _best_ceiling(hardware: Hardware, jobs: list[_Job]) -> Peak | None:
    """One divisor for all rows, so that their MFUs differ only as their speeds do."""
    ceilings = [
        outcome.ceiling_flops
        for _, outcome, _, speed in jobs
        if outcome and outcome.ceiling_flops and speed
        if _kind(speed.setup.hardware) == _kind(hardware)
    ]
    return measured_peak(hardware, max(ceilings)) if ceilings else None


def _kind(used: Hardware | SweepRow) -> tuple[object, ...]:
    return used.device_name, used.precision


def _add_scaling(row: SweepRow, rows: list[SweepRow]) -> None:
    alike = [
        other
        for other in rows
        if (_kind(other), other.micro_batch_size) == (_kind(row), row.micro_batch_size)
    ]
    baseline = min(alike, key=lambda other: other.devices)
    if len(alike) > 1 and row.p_core and baseline.p_core:
        row.baseline, row.speedup = baseline.name, row.p_core / baseline.p_core
        row.scaling_efficiency = row.speedup * baseline.devices / row.devices


def describe_sweep(sweep: SweepMetrics) -> str:
    """For the terminal."""
    table = [
        ["layout", "batch", "e2e_time", "p_whole", "p_train", "p_core", "MFU", "memory", "scaling"]
    ]
    for row in sweep.rows:
        speeds = (row.p_whole, row.p_train, row.p_core)
        gibibytes = row.memory_bytes and row.memory_bytes / 2**30
        figures = [
            _cell(row.e2e_time, "{:.1f} s"),
            *(_cell(speed, "{:.2f}") for speed in speeds),
            _cell(row.mfu, "{:.1%}"),
            _cell(gibibytes, "{:.2f} GiB"),
            _cell(row.scaling_efficiency, "{:.0%}"),
        ]
        table.append([row.layout, str(row.micro_batch_size), *figures])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in table]
    lines += [f"{row.name}, {row.status}: {row.problem}" for row in sweep.rows if row.problem]
    return "\n".join([*lines, *sweep.notes])


def _cell(figure: float | None, form: str) -> str:
    return "-" if figure is None else form.format(figure)
