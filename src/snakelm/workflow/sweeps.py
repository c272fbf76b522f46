"""What the workflow knows of a sweep: which points are due, and which cannot run here."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from snakelm.config import RunConfig, RunFolder, dump_run, load_run
from snakelm.config.points import Point, PointFolder, sweep_points, sweep_table
from snakelm.config.section import suggest
from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.perf.smi import find_tools
from snakelm.report.sweep import PointOutcome, SweepTable, current_outcome, point_settings

# In the words of PyTorch's allocators, of Slurm, and of our launcher after the system's kill.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|MemoryError|oom.kill|when memory runs out", re.IGNORECASE
)
_LONGEST_REASON = 300


def find_point(run: RunConfig, name: str) -> Point:
    points = {point.name: point for point in sweep_points(run)}
    if name not in points:
        remedy = suggest(name, points) if points else "Give the run a `sweep` section."
        raise UserError(f"the sweep has no point {name}. {remedy}")
    return points[name]


def is_table_current(folder: RunFolder, run: RunConfig) -> bool:
    """Whether it has the rows that the run lists. A newer point is left to Snakemake."""
    with suppress(UserError):
        rows = SweepTable.read(sweep_table(folder)).rows
        return [row.name for row in rows] == [point.name for point in sweep_points(run)]
    return False


def is_due(folder: RunFolder, point: Point) -> bool:
    return current_outcome(folder, point) is None


def write_config(folder: RunFolder, point: Point) -> None:
    write_text(point.folder(folder).config, dump_run(point.run))


def check_fits_here(name: str, point: Point) -> None:
    """On one machine. A row must not bear the name of hardware that it did not run on."""
    subject, ranks = f"sweep point {point.name} of {name}", point.run.parallel.ranks
    if point.shape and point.shape[0] > 1:
        raise UserError(
            f"{subject} needs {point.shape[0]} nodes, and this is one machine. "
            "Use a Slurm profile, or leave that layout out of sweep.layouts."
        )
    if point.run.train.device != "cpu" and 0 < (present := _accelerators(ranks)) < ranks:
        raise UserError(
            f"{subject} needs {ranks} devices, and this machine has {present}. "
            "Leave that layout out of sweep.layouts, or set train.device to cpu."
        )


def _accelerators(most: int) -> int:
    """As the vendor's tool counts them, since Snakemake's Python may have no PyTorch."""
    for tool in find_tools():
        with suppress(OSError, subprocess.SubprocessError):
            if readings := tool.read(most):
                return len(readings)
    return 0


def begin_afresh(folder: PointFolder) -> None:
    """A point has no checkpoint to go on from, so an earlier attempt's times are none of its."""
    for step in ("pretrain", "report"):
        folder.events(step).unlink(missing_ok=True)


def record_lack_of_memory(folder: PointFolder, log: Path) -> bool:
    """If that is what the log of a failed attempt tells, it is the point's result."""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    reason = next(filter(_OUT_OF_MEMORY.search, lines), None)
    if reason is not None:
        PointOutcome(
            settings=point_settings(load_run(folder.config)),
            out_of_memory=reason.removeprefix("error:").strip()[:_LONGEST_REASON],
        ).write(folder.outcome)
    return reason is not None
