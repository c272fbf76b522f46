"""What a step needs of a machine. The site's nodes and Slurm's limits then shape the request."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from snakelm.config import RunConfig
from snakelm.core.errors import UserError

if TYPE_CHECKING:
    from snakelm.models import Architecture

ALL_CORES = math.inf  # for a step that is timed, so that nothing runs beside it
BASE_MEMORY_GB = 6  # Python, PyTorch and a device's runtime
_ASSUMED_VOCABULARY = 65536  # until the tokenizer is there


def expected_architecture(run: RunConfig) -> "Architecture":
    # Every step imports this file, and only a Slurm request needs the models and their formats.
    from snakelm.checkpoint.sizing import architecture_of_run
    from snakelm.models import architecture_of

    try:
        return architecture_of_run(run)
    except UserError:
        return architecture_of(run.model.model_copy(update={"vocab_size": _ASSUMED_VOCABULARY}))


def _weights_gb(run: RunConfig) -> float:
    """In fp32."""
    return 4e-9 * expected_architecture(run).parameters


def memory_for_a_few_tensors(run: RunConfig, has_devices: bool) -> float:
    """None is larger than a layer."""
    return BASE_MEMORY_GB + 2 * _weights_gb(run) / run.model.depth


def minutes_to_read_the_model(run: RunConfig) -> float:
    """Slurm starts a short job sooner. This allows for storage as slow as 20 MB/s."""
    return 30 + 2 * _weights_gb(run)


def as_long_as_allowed(run: RunConfig) -> float:
    return math.inf


@dataclass(frozen=True)
class Resources:
    threads: float = 1  # at most, on one machine
    spares_a_core: Callable[[RunConfig], bool] | None = None  # of those, for a step beside it
    cpus_per_task: int | None = None  # in a Slurm job. None: as the site file says
    # A task for each rank of the first of these sections that the run uses, or else one task.
    layouts: tuple[Literal["parallel", "inference", "evaluate"], ...] = ()
    max_nodes: int | None = None
    # Of one task, given whether it has a device. If not, the model too lies in the host's memory.
    memory_gb: Callable[[RunConfig, bool], float] = memory_for_a_few_tensors
    minutes: Callable[[RunConfig], float] = minutes_to_read_the_model
