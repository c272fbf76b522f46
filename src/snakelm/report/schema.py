"""The shape of metrics.json. docs/reference/results.md describes the keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from snakelm.checkpoint.trained import StepRange
from snakelm.config import Precision
from snakelm.core.errors import NewerFormat, UserError
from snakelm.data.tokens.summary import CorpusSummary
from snakelm.evaluate.record import RunScore, ScoredText
from snakelm.hardware.mfu import FLOP_RULE
from snakelm.plan.schema import Choice, Plan
from snakelm.report.sweep import SweepMetrics

METRICS_VERSION = 2
_UNPREDICTED = {"prefill_ms", "decode_tokens_per_second"}  # which version 1 had predictions of

Row = dict[str, Any]  # figures by their path in metrics.json, as in `train.step_parts.data`
FindingKind = Literal[
    "wrong_peak",
    "no_peak",
    "outside_band",
    "slow_loader",
    "tiny_batch",
    "memory_to_spare",
    "unsteady_steps",
    "shared_cores",
    "slow_rank",
    "pipeline_idle",
    "communication",
    "slow_checkpoints",
    "padding",
    "collapsed_router",
    "uneven_experts",
]
Severity = Literal["error", "warning", "note"]
Topic = Literal["band", "peak", "cause", "memory", "sharing", "scaling"]
Status = Literal["fine", "attention", "not_measured"]


class ModelMetrics(BaseModel):
    family: str
    parameters: int | None
    active_parameters: int | None = None  # without the experts that a token is not sent to
    flops_per_sample: int | None
    flop_rule: str = FLOP_RULE
    flops_per_sample_causal: int | None = None  # with causal attention halved
    flops_per_sample_6n: int | None = None
    hardware_flops_per_sample: int | None = None  # with activation checkpointing
    tokens_per_sample: int | None = None  # an encoder's and a decoder's together


class DeviceMetrics(BaseModel):
    name: str
    count: int
    precision: Precision
    peak_flops: float | None  # of one of the `count`
    peak_source: str | None
    peak_measured: bool | None
    ceiling_flops: float | None = None  # the GEMM profile's best, for one of the `count`
    hosts: int = 1


class StepParts(BaseModel):
    """Seconds a step, as the mean over ranks and timed steps. Each is measured by itself."""

    data: float
    compute: float
    communication: float
    pipeline_idle: float  # the pipeline bubble
    optimizer: float
    checkpoint: float  # spread over all steps

    @property
    def total(self) -> float:
        return sum(self.model_dump().values())


class ProbeMetrics(BaseModel):
    """The bare model: forward passes on dummy input, without gradients."""

    forward_seconds: float  # of one micro-batch, on the slowest rank's layers
    samples_per_second: float  # of training, if a step cost three forward passes and no more
    mfu: float | None  # at that rate


class MemoryMetrics(BaseModel):
    basis: Literal["device", "host"]  # on a CPU, a host's ranks together against the host
    peak_bytes: int  # on the fullest device or host
    total_bytes: int
    share: float
    rank_bytes: list[int]  # each rank's own peak


class SlowestRank(BaseModel):
    rank: int
    host: str
    seconds: float  # its own work in a step
    median_seconds: float  # of all ranks


class NodeMetrics(BaseModel):
    """What the vendor's tool showed of a node's devices. A figure that it lacks is None."""

    host: str
    memory_percent: float | None = None  # the most on any device, as is the temperature
    memory_gb: float | None = None
    temperature_celsius: float | None = None
    utilization_percent: float | None = None  # the mean over devices and time, as is the power
    power_watts: float | None = None


class TrainMetrics(BaseModel):
    steps: int
    final_loss: float | None
    val_loss: float | None
    unigram_val_loss: float | None
    scores: dict[str, float] = {}  # ROUGE, times 100
    reached_target: bool | None = None
    layout: str | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    timed_steps: int = 0
    e2e_time: float | None = None  # seconds
    p_whole: float | None = None
    p_train: float | None = None
    p_core: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    mfu_problem: str | None = "events/pretrain.jsonl holds no timed step."
    hfu: float | None = None
    mfu_causal: float | None = None
    mfu_6n: float | None = None
    padding_share: float | None = None  # of the FLOPs
    step_seconds: float | None = None  # the mean by the wall clock, with a share of checkpoints
    step_spread: float | None = None  # (90th - 10th percentile) / median, of step times
    core_wait_share: float | None = None  # of a step: ready to run, with no CPU core free
    step_parts: StepParts | None = None
    rank_seconds: list[float] | None = None  # each rank's own work in a step, without waiting
    slowest_rank: SlowestRank | None = None
    nodes: list[NodeMetrics] = []
    probe: ProbeMetrics | None = None
    memory: MemoryMetrics | None = None
    traces: list[str] = []  # profiler traces, relative to the run's folder


class ExpertMetrics(BaseModel):
    """The load on the routed experts, over the `steps` that end with the last saved one."""

    count: int  # in each layer
    per_token: int
    after_step: int
    steps: int
    layers: list[int]  # those with a router. The next two lists have an item for each
    load: list[list[int]]  # the tokens that each expert got
    imbalance: list[float]  # 0 if all get as many, and 1 if all tokens go to the same experts
    max_imbalance: float
    max_load: float  # the busiest expert's, as a multiple of the even share
    idle_experts: int  # of all layers, with under a tenth of the even share
    collapsed_layers: list[int] | None  # None if the run is too short to tell
    # With expert parallelism, and over the timed steps:
    max_rank_load: float | None = None  # a layer's busiest rank's, as a multiple of the even share
    estimated_wait_share: float | None = None  # of a step, for that rank, going by FLOPs


class InferenceMetrics(BaseModel):
    prefill_ms: float
    decode_tokens_per_second: float | None
    device_name: str
    dtype: Precision
    tensor: int
    pipeline: int = 1
    quantize: str | None = None
    decode_bytes_per_second: float | None = None
    bandwidth_share: float | None = None
    bandwidth_basis: str | None = None


class DataMetrics(BaseModel):
    """The whole of a run's data. A figure is None unless it is known of every data set."""

    documents: int  # or pairs or conversations
    tokens: int
    bytes_per_token: float | None
    dropped_documents: int | None
    replaced_surrogates: int | None
    epochs: float  # of the data set that is seen most often
    corpora: list[CorpusSummary]


class EvaluationMetrics(BaseModel):
    test_loss: float | None  # None for a blend, which has one for each data set
    scores: list[RunScore]  # of the run's result, the test share first
    curve: list[RunScore]  # of earlier steps
    texts: list[ScoredText]
    notes: list[str]
    dtype: str | None
    quantize: str | None
    device_name: str | None


class Finding(BaseModel):
    """All in plain text."""

    kind: FindingKind
    severity: Severity = "warning"  # which costs speed. An error makes the figures unreliable
    title: str
    evidence: str
    remedy: str


class Answer(BaseModel):
    """To one of the questions that a reviewer asks of an MFU."""

    topic: Topic
    question: str
    status: Status
    answer: str


class Compared(BaseModel):
    predicted: float
    measured: float
    error: float | None  # predicted / measured - 1
    unlike: str | None = None  # why the two are not of the same thing, and have no error


class Prediction(BaseModel):
    """How the plan of a measured run held."""

    made: Literal["beforehand", "afterwards"] | None = None
    figures: dict[str, Compared] = {}
    problem: str | None = None  # why there is no plan

    @field_validator("figures")
    @classmethod
    def _of_training(cls, figures: dict[str, Compared]) -> dict[str, Compared]:
        return {name: each for name, each in figures.items() if name not in _UNPREDICTED}


class RehearsalMetrics(BaseModel):
    reason: str  # why the real run did not happen here
    command: str  # that starts it
    settings_here: list[str] | None  # that would fit the devices present, as `--set` takes them
    advice_here: str
    layouts: list[Choice]  # predictions for the full size, the fastest first
    twin: str  # its name. All that follows is the twin's, and was measured
    twin_folder: str  # relative to the run's
    model: ModelMetrics
    device: DeviceMetrics | None
    train: TrainMetrics | None
    inference: InferenceMetrics | None
    step_seconds: dict[str, float]


class Metrics(BaseModel):
    schema_version: int = Field(default=METRICS_VERSION, le=METRICS_VERSION)
    run: str
    mode: Literal["measured", "rehearsal"] = "measured"
    twin_of: str | None = None  # the run that this small one rehearsed
    model: ModelMetrics
    device: DeviceMetrics | None
    train: TrainMetrics | None
    inference: InferenceMetrics | None
    experts: ExpertMetrics | None = None
    data: DataMetrics | None = None
    evaluation: EvaluationMetrics | None = None
    findings: list[Finding] = []  # the gravest first
    answers: list[Answer] = []  # all six, or none if the run has not trained
    sweep: SweepMetrics | None = None
    plan: Plan | None = None
    prediction: Prediction | None = None  # of a measured run
    rehearsal: RehearsalMetrics | None = None
    step_seconds: dict[str, float]
    settings: dict[str, Any] = {}  # as in {"train.lr": 0.003}. Of training, the last step's
    step_ranges: list[StepRange] = []
    provenance: dict[str, Any]

    def row(self) -> Row:
        """Settings and provenance have no fixed keys, so they stay whole."""
        values = self.model_dump(mode="json")
        whole = {key: values.pop(key) for key in ("settings", "provenance")}
        return flatten(values) | whole

    @classmethod
    def read(cls, path: Path) -> "Metrics":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            problems = error.errors() if isinstance(error, ValidationError) else []
            if any(each["type"] == "less_than_equal" for each in problems):
                raise NewerFormat.of(path) from None
            raise UserError(f"cannot read {path}. Run the report step again.") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> Row:
    """Lists stay whole, and what is null is left out."""
    row: Row = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            row |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            row[prefix + key] = value
    return row
