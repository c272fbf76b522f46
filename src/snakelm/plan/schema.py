"""A plan, and what a search found. Every figure in them is a prediction."""

from pydantic import BaseModel, field_validator

from snakelm.config import Precision
from snakelm.core.records import Record

PLAN_VERSION = 2  # version 1 also had generation's speed, which reading leaves out


class PlannedDevice(BaseModel):
    name: str
    type: str  # cpu or cuda, which is also HIP
    per_node: int | None  # None where all ranks share one host
    memory_bytes: int | None  # of one device, or of a CPU's host


class Footprint(BaseModel):
    """Of the fullest device."""

    peak_bytes: int  # in tensors
    kinds: dict[str, int]  # they add up to `peak_bytes`
    allowance_bytes: int  # for what is no tensor
    stage: int  # its place in the pipeline, from 0
    usable_bytes: int | None  # what tensors may take of its memory, if that is known
    fits: bool


class PlannedParts(BaseModel):
    """Seconds of a step, as the mean over ranks. The names are those of the measured parts."""

    compute: float
    communication: float
    pipeline_idle: float
    optimizer: float

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.pipeline_idle + self.optimizer


class TimedRun(BaseModel):
    name: str  # its folder: a run's, or a sweep point's
    started: float  # the time of its attempt's `start` event
    weight: float  # those of a part add up to less than 1, as far as the runs are unlike the plan


class Correction(BaseModel):
    """Of one part of a step, by how its prediction held for real runs."""

    part: str
    factor: float
    runs: list[TimedRun]  # the most similar first


class TrainingPlan(BaseModel):
    layout: str  # as in "DP 6 x TP 4 x PP 4, ZeRO-1"
    devices: int
    nodes: int
    precision: Precision
    attention: str
    micro_batch_size: int
    micro_batches: int
    stage_layers: list[int]
    memory: Footprint
    step_seconds: float
    step_parts: PlannedParts
    samples_per_second: float
    tokens_per_second: float
    peak_flops: float  # of one device
    mfu: float
    hfu: float
    steps: int | None  # None where they follow from epochs of a corpus
    seconds_to_finish: float | None
    corrections: list[Correction] = []  # which the times and rates above include
    is_guess: bool = False  # whether they rest on no measurement and no data sheet

    @property
    def timed_runs(self) -> list[str]:
        return list(dict.fromkeys(run.name for each in self.corrections for run in each.runs))


class InferencePlan(BaseModel):
    layout: str  # as in "TP 8 x PP 1"
    devices: int
    nodes: int
    dtype: Precision
    quantize: str | None
    prompts: int  # in a batch
    prompt_tokens: int
    new_tokens: int
    memory: Footprint


class DiskPlan(BaseModel):
    peak_bytes: int
    kinds: dict[str, int]
    unknown: list[str] = []  # what is left out, since only a download would tell its size


class Plan(Record):
    """What `snakelm plan --json` prints."""

    version: int = PLAN_VERSION
    family: str
    parameters: int
    active_parameters: int | None = None  # that a token passes, in a mixture of experts
    flops_per_sample: int
    device: PlannedDevice
    peak_bytes_per_device: int  # with the allowance. Of training, unless the run only generates
    fits: bool  # training and inference both
    samples_per_second: float | None  # None in a run that only generates
    training: TrainingPlan | None
    inference: InferencePlan
    disk: DiskPlan
    problems: list[str]  # why it does not fit
    advice: list[str]
    assumptions: list[str]

    @field_validator("version")
    @classmethod
    def _as_read(cls, version: int) -> int:
        """An earlier plan has today's keys once it is read, and a report stores it again."""
        return max(version, PLAN_VERSION)


class Choice(BaseModel):
    """Settings that fit."""

    settings: dict[str, dict[str, int | bool | str | None]]  # by section of the run file
    training: TrainingPlan | None = None  # one of these two
    inference: InferencePlan | None = None

    @property
    def overrides(self) -> list[str]:
        """As `--set` takes them."""
        return [
            f"{section}.{key}={as_yaml(value)}"
            for section, values in self.settings.items()
            for key, value in values.items()
        ]


class Search(BaseModel):
    devices: int
    tried: int  # settings that were timed. Those that had no chance are not among them
    choices: list[Choice]  # the best first
    notes: list[str] = []  # on what no choice mends


def as_yaml(value: int | bool | str | None) -> str:
    return "null" if value is None else str(value).lower()
