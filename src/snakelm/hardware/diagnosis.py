"""What the doctor found: sentences for people, and figures for programs."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, computed_field

from snakelm.config import Precision
from snakelm.core.errors import UserError
from snakelm.core.ranks import host_name
from snakelm.core.records import Record

Kernel = Literal[
    "product",  # a matmul: for each FLOP of the forward pass
    "attention",  # the same, of the fused kernel
    "stream",  # for each byte that an addition reads or writes
    "call",  # for each operation, however small, when one follows another
    "cold_call",  # the same on a CPU, after a kernel that has taken Python out of the caches
    "native_call",  # and that of a kernel in C, with the Python around it
    "matmul_call",  # and that of a matmul. On a CPU, the other kinds are without their calls
    "layer_norm",  # this and the rest: for each element
    "rms_norm",
    "gelu",
    "gelu_tanh",
    "softmax",
    "mask",
    "dropout",
    "adamw",  # with the gradient's norm
]
TIMED_HEAD_SIZE = 64
Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Passes(NamedTuple):
    """Seconds."""

    forward: float
    backward: float


class KernelRates(BaseModel):
    """How long the operations of a training step take on one rank."""

    precision: Precision
    seconds: dict[Kernel, Passes]
    cores: int | None = None  # of a CPU, which its host's ranks shared


class Finding(BaseModel, frozen=True):
    check: str
    status: Literal["ok", "warning", "failed"]
    message: str
    remedy: str | None = None

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        line = f"{status:<8} {self.check:<11} {self.message}"
        return f"{line}\n{'':<20} -> {self.remedy}" if self.remedy else line


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, status="ok", message=message)


def warning(check: str, message: str, remedy: str) -> Finding:
    return Finding(check=check, status="warning", message=message, remedy=remedy)


def failure(check: str, message: str, remedy: str) -> Finding:
    return Finding(check=check, status="failed", message=message, remedy=remedy)


def any_failed(findings: list[Finding]) -> bool:
    return any(finding.status == "failed" for finding in findings)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


class Device(BaseModel):
    name: str
    type: str  # cpu, cuda or hip
    table_entry: str | None  # in config/devices.yaml
    memory_bytes: int  # for a CPU, its host's
    free_bytes: int


class RankResult(BaseModel):
    rank: int
    host: str
    device: Device
    gemm_flops: dict[Precision, float]  # of the precisions that gave right answers
    attention: dict[Precision, list[str]]  # the kinds that did
    grouped_matmul: dict[Precision, bool] = {}  # whether experts need no loop
    kernels: KernelRates | None = None  # in the precision that training takes, for `snakelm plan`


class Exchange(NamedTuple):
    """A collective of B bytes over n ranks takes (n - 1) x (`seconds` + B / n x `per_byte`)."""

    seconds: float
    per_byte: float


class Lockstep(BaseModel):
    """CPU ranks that compute and exchange in turn, as in training."""

    exchanges: dict[Collective, Exchange]  # from when the last rank arrives
    lag: float  # the mean wait for that rank, as a share of the time spent computing


class AllReduce(BaseModel):
    """As the slowest rank saw it."""

    ranks: int  # in the group
    message_bytes: int
    bus_bytes_per_second: float  # message_bytes x 2 (ranks - 1) / ranks, over the time
    latency_seconds: float  # of a single number
    lockstep: Lockstep | None = None


class Storage(BaseModel):
    path: str
    free_bytes: int
    locks: bool  # that hold between all ranks


class Diagnosis(Record):
    """doctor.json. What a failure kept from being measured is empty."""

    version: int = 2  # 1 has a CPU's kernels with their calls, and timed in a loop
    findings: list[Finding] = []
    versions: dict[str, str] = {}  # on rank 0
    ranks: list[RankResult] = []
    slowest_rank: int | None = None
    within_node: AllReduce | None = None
    between_nodes: AllReduce | None = None
    storage: list[Storage] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not any_failed(self.findings)

    def raise_if_failed(self) -> None:
        failures = [f"\n  {f.message}. {f.remedy}" for f in self.findings if f.status == "failed"]
        if failures:
            raise UserError(f"the doctor on {host_name()} found:{''.join(failures)}")
