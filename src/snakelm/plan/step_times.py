"""How long the steps of a real run took. The data folder keeps that, for later plans."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from snakelm.config import RunConfig
from snakelm.core.errors import UserError
from snakelm.core.records import Record
from snakelm.plan.schema import PlannedParts

STEP_TIMES_FOLDER = "step_times"  # in the data folder


class StepTimes(Record):
    """Of one job: a run or a sweep's point, with one set of settings."""

    folder: str  # the job's, as an absolute path
    started: float  # the time of its attempt's `start` event
    device_name: str
    cores: int | None  # that a host's ranks shared. None on accelerators
    hosts: PositiveInt
    parameters: PositiveInt
    settings: dict[str, Any]  # a run file, with all that the trainer chose filled in
    steps: PositiveInt  # that were timed
    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)]  # their median, without the data
    parts: PlannedParts | None  # their means. None where PyTorch lacks the hooks that time them
    disturbance: str | None = None  # why it says nothing about an idle machine

    @cached_property
    def run(self) -> RunConfig:
        return RunConfig.model_validate(self.settings)

    @property
    def name(self) -> str:
        """As in results/gpt2/sweep/2x4-b4."""
        folder, here = Path(self.folder), Path.cwd()
        return str(folder.relative_to(here) if here in folder.parents else folder)

    def keep(self, folder: Path) -> None:
        """In place of an earlier attempt at the same job, unless only that was undisturbed."""
        job = self.model_dump_json(include={"folder", "device_name", "cores", "hosts", "settings"})
        digest = hashlib.sha256(job.encode()).hexdigest()
        path = folder / f"{Path(self.folder).name[:40]}-{digest[:12]}.json"
        earlier = _read(path)
        if not self.disturbance or earlier is None or earlier.disturbance:
            self.write(path)


def read_step_times(folder: Path) -> list[StepTimes]:
    """The newest first."""
    with suppress(OSError):
        found = filter(None, map(_read, folder.glob("*.json")))
        return sorted(found, key=lambda each: each.started, reverse=True)
    return []


def _read(path: Path) -> StepTimes | None:
    """None if it is damaged, from a newer release, or of a family that is not installed."""
    with suppress(UserError, ValueError):
        times = StepTimes.read(path)
        if times.run.model.vocab_size and all(0 <= s < 1e9 for _, s in times.parts or ()):
            return times
    return None
