"""The points of a sweep: each is a short run of its own, with a folder inside its run's."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

from snakelm.config.measure import MeasureConfig
from snakelm.config.paths import RunFolder
from snakelm.config.run import RunConfig
from snakelm.config.section import validate
from snakelm.config.sweep import LAYOUT
from snakelm.core.errors import UserError

POINT_NAME = rf"(?:{LAYOUT}-)?b[0-9]+"


class PointFolder(RunFolder):
    """results/RUN/sweep/POINT."""

    @property
    def name(self) -> str:
        root = self.root.absolute()
        return f"{root.parents[1].name}/{root.name}"

    @property
    def outcome(self) -> Path:
        return self.root / "point.json"


@dataclass(frozen=True)
class Point:
    name: str  # as in 2x8-b32
    shape: tuple[int, int] | None  # nodes, and devices on each. None is the run's own layout
    run: RunConfig
    exclusive: bool

    def folder(self, parent: RunFolder) -> PointFolder:
        return PointFolder(parent.root / "sweep" / self.name)


def sweep_table(folder: RunFolder) -> Path:
    return folder.root / "sweep.json"


def point_folders(folder: RunFolder) -> list[PointFolder]:
    """All that have begun, whether or not the run still lists them."""
    return [PointFolder(path.parent) for path in sorted(folder.root.glob("sweep/*/config.yaml"))]


def sweep_points(run: RunConfig) -> list[Point]:
    """Layouts in the order given, for each batch size. One that cannot work is refused by name."""
    if run.sweep is None:
        return []
    if not run.trains:
        raise UserError("sweep times training, which needs a `data` section")
    layouts: list[str | None] = [*run.sweep.layouts] or [None]
    sizes = run.sweep.batch_sizes or [run.micro_batch_size]
    return [_point(run, layout, size) for size, layout in product(sizes, layouts)]


def _point(run: RunConfig, layout: str | None, micro_batch_size: int) -> Point:
    """Replicas fill the devices. Each accumulates as many micro-batches as in the run itself."""
    assert run.sweep is not None
    parallel, name, shape = run.parallel, f"b{micro_batch_size}", None
    replicas = parallel.data
    if layout:
        nodes, devices = map(int, layout.split("x"))
        name, shape = f"{layout}-{name}", (nodes, devices)
        replicas, spare = divmod(nodes * devices, parallel.ranks // parallel.data)
        if spare or devices % parallel.tensor or replicas % parallel.expert:
            keys = [key for key in ("context", "expert") if getattr(parallel, key) > 1]
            times = " x ".join(
                f"parallel.{k} ({getattr(parallel, k)})" for k in ("pipeline", *keys)
            )
            raise UserError(
                f"sweep.layouts: {layout} cannot hold whole replicas of the model. Each takes "
                f"parallel.tensor ({parallel.tensor}) devices of one node, {times} times over. "
                "Change that layout, or leave it out."
            )
    values = run.model_dump(include={"model", "data", "tokenizer", "train", "parallel"})
    if run.decontaminates:  # else it would not find the run's token files
        values["evaluate"] = run.evaluate.model_dump(include={"texts", "tasks"})
    values["parallel"]["data"] = replicas
    values["train"] |= {
        "steps": run.sweep.steps,
        "epochs": None,
        "micro_batch_size": micro_batch_size,
        "global_batch_size": replicas * micro_batch_size * run.micro_batches,
        "eval_batches": 0,
        "max_minutes": None,
        "initial_loss_scale": 1.0,  # a step that overflows skips the optimiser, and looks fast
    }
    values["measure"] = MeasureConfig(probe=False)
    return Point(name, shape, validate(RunConfig, values, f"sweep: {name}"), run.sweep.exclusive)
