"""All that the workflow does for a sweep: which points are due, and which cannot run here."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snakelm.config import RunFolder, load_run
from snakelm.config.paths import run_folder
from snakelm.config.points import Point, PointFolder, sweep_points, sweep_table
from snakelm.config.project import ClusterConfig
from snakelm.config.section import suggest
from snakelm.config.site import SITE_FILE, SiteConfig
from snakelm.core.console import warn
from snakelm.core.errors import UserError
from snakelm.hardware.accelerators import count_accelerators
from snakelm.report.sweep import (
    PointOutcome,
    SweepTable,
    current_outcome,
    describe_sweep,
    point_settings,
)
from snakelm.steps.settings import write_request
from snakelm.workflow.runs import Runs, run_file
from snakelm.workflow.slurm.commands import list_nodes
from snakelm.workflow.slurm.preflight import check_request
from snakelm.workflow.slurm.request import Request, request_for

# In the words of PyTorch's allocators and of Slurm. A bare SIGKILL may have come from anyone.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|oom.kill", re.I)
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_LONGEST_REASON = 300


class Sweeps:
    """A point is named by its run's name and its own. `cluster` is None on one machine."""

    def __init__(self, runs: Runs, site: SiteConfig, cluster: ClusterConfig | None) -> None:
        self._runs, self._site, self._cluster = runs, site, cluster
        self._obstacles: dict[str, dict[str, str]] = {}
        self._tabled: list[str] = []

    @property
    def folders(self) -> list[RunFolder]:
        """Of the points of the runs that have been asked for."""
        asked = self._runs.asked_for.items()
        return [each.folder(run_folder(name)) for name, run in asked for each in sweep_points(run)]

    def is_due(self, name: str, point: str) -> bool:
        outcome = current_outcome(run_folder(name), self._point(name, point))
        return outcome is None or outcome.obstacle is not None

    def request(self, name: str, point: str) -> Request:
        assert self._cluster is not None
        return request_for_point(name, self._point(name, point), self._site, self._cluster.gres)

    def check(self, name: str, point: str) -> None:
        """Refuse a point that the machines at hand cannot take."""
        if self._cluster is None:
            check_fits_here(name, self._point(name, point))
            return
        request = self.request(name, point)
        if list_nodes():  # a dry run works without Slurm
            check_request(request, f"sweep point {point} of {name}")

    def table_inputs(self, name: str, targets: Collection[str]) -> tuple[list[Path], bool]:
        """The outcomes that the table waits for, and whether it has other rows than the run lists.

        A table that is itself among the `targets` waits for every point.
        """
        folder, points = run_folder(name), sweep_points(self._runs[name])
        if not points:
            raise UserError(
                f"{run_file(name)} has no sweep. Add one, such as sweep: {{layouts: [1x1, 1x2]}}"
            )
        obstacles = {} if str(sweep_table(folder)) in targets else self._find_obstacles(name)
        outcomes = [each.folder(folder).outcome for each in points if each.name not in obstacles]
        with suppress(UserError):
            problems = {row.name: row.problem for row in SweepTable.read(sweep_table(folder)).rows}
            if list(problems) == [each.name for each in points]:
                return outcomes, problems | obstacles != problems
        return outcomes, True

    def begin(
        self, points: Collection[tuple[str, str]], steps: Collection[tuple[str, str]]
    ) -> None:
        """Before the jobs of `points` start, and `steps`, each with its run's name."""
        for name, point in points:
            write_config(run_folder(name), self._point(name, point))
        self._tabled = [name for step, name in steps if step == "sweep"]
        for name in self._tabled:
            # Its row will give the reason, and it stays due for machines that can take it.
            for point, obstacle in self._obstacles.get(name, {}).items():
                folder, unplaced = run_folder(name), self._point(name, point)
                write_config(folder, unplaced)
                outcome = PointOutcome(settings=point_settings(unplaced.run), obstacle=obstacle)
                outcome.write(unplaced.folder(folder).outcome)

    def show(self) -> None:
        for name in self._tabled:
            table = describe_sweep(SweepTable.read(sweep_table(run_folder(name))))
            print(f"\nSweep of {name}, in samples/s:\n{table}\n", flush=True)

    def _point(self, name: str, point: str) -> Point:
        points = {each.name: each for each in sweep_points(self._runs[name])}
        if point not in points:
            remedy = suggest(point, points) if points else "Give the run a `sweep` section."
            raise UserError(f"{run_file(name)}: the sweep has no point {point}. {remedy}")
        return points[point]

    def _find_obstacles(self, name: str) -> dict[str, str]:
        """Why each due point that cannot be placed here cannot."""
        if name not in self._obstacles:
            self._obstacles[name] = found = {}
            for point in sweep_points(self._runs[name]):
                try:
                    if self.is_due(name, point.name):
                        self.check(name, point.name)
                except UserError as error:
                    found[point.name] = str(error).splitlines()[0].strip()
                    warn(f"{found[point.name]} Its row will say that it was not run.")
        return self._obstacles[name]


def request_for_point(name: str, point: Point, site: SiteConfig, gres: str) -> Request:
    """For a job of the sweep of the run called `name`."""
    class_name = site.device_class(name)
    if point.shape and 0 < (room := site.nodes[class_name].count) < point.shape[1]:
        raise UserError(
            f"sweep point {point.name} of {name} needs {point.shape[1]} devices in a node, but "
            f"nodes.{class_name} in {SITE_FILE} has {room}. Change sweep.layouts, or name another "
            "class in placement.runs."
        )
    request = request_for("sweep_point", name, point.run, site, gres, point.shape)
    # On a shared node, another job's traffic would be timed too.
    return replace(request, exclusive=point.exclusive)


def write_config(folder: RunFolder, point: Point) -> None:
    write_request(point.folder(folder), point.run)


def check_fits_here(name: str, point: Point) -> None:
    """On one machine. A row must not bear the name of hardware that it did not run on."""
    subject, ranks = f"sweep point {point.name} of {name}", point.run.parallel.ranks
    if point.shape and point.shape[0] > 1:
        raise UserError(
            f"{subject} needs {point.shape[0]} nodes, and this is one machine. "
            "Use a Slurm profile, or leave that layout out of sweep.layouts."
        )
    if point.run.train.device != "cpu" and 0 < (present := count_accelerators()) < ranks:
        raise UserError(
            f"{subject} needs {ranks} devices, and this machine has {present}. "
            "Leave that layout out of sweep.layouts, or set train.device to cpu."
        )


def begin_afresh(folder: PointFolder) -> None:
    """A point has no checkpoint to go on from, so an earlier attempt's times are none of its."""
    for step in ("pretrain", "report"):
        folder.events(step).unlink(missing_ok=True)


def kills_for_memory() -> int:
    """How many processes of this control group the kernel has killed for that, so far."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            counters = {"": "memory.events", "memory": "memory.oom_control"}.get(controller)
            if (
                counters
                and (path := _CONTROL_GROUPS / f"./{controller}{group}" / counters).exists()
            ):
                found = re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE)
                return int(found[1]) if found else 0
    return 0


def record_lack_of_memory(folder: PointFolder, log: Path, kernel_killed: bool = False) -> bool:
    """If that is why an attempt failed, by its log or the kernel's count, it is the result."""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    reason = next(filter(_OUT_OF_MEMORY.search, lines), None)
    if reason is None and kernel_killed:
        reason = "The kernel killed it, for lack of memory."
    if reason is not None:
        PointOutcome(
            settings=point_settings(load_run(folder.config)),
            out_of_memory=reason.removeprefix("error:").strip()[:_LONGEST_REASON],
        ).write(folder.outcome)
    return reason is not None
