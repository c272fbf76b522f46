"""What pretrain.jsonl says about a training, across all its attempts."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from snakelm.perf.mfu import Hardware
from snakelm.tracking.events import Event
from snakelm.tracking.tail import EventTail

_SPEED_OPTIONS = ("attention", "train.recompute", "parallel.sequence", "parallel.schedule")


@dataclass(frozen=True)
class Setup:
    """Steps are comparable in speed only if they agree on all of this."""

    hardware: Hardware
    layout: str
    hosts: int
    global_batch_size: int
    micro_batch_size: int
    options: tuple[object, ...] = ()  # the values of _SPEED_OPTIONS


class Step(NamedTuple):
    loss: float  # NaN where it was not finite
    data_seconds: float
    compute_seconds: float
    warmup: bool
    setup: Setup


@dataclass(frozen=True)
class Throughput:
    """Samples a second on all ranks together, by FlagPerf's definitions."""

    setup: Setup
    timed_steps: int
    p_core: float  # forward, backward and optimiser
    p_train: float  # and fetching data
    p_whole: float  # and validation and checkpoints


@dataclass
class History:
    steps: dict[int, Step] = field(default_factory=dict)
    val_losses: dict[int, float] = field(default_factory=dict)
    pause_seconds: dict[Setup, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def throughput(self) -> Throughput | None:
        """Of the set-up that ran the last step. A later attempt that ran none changes nothing."""
        if not self.steps:
            return None
        setup = self.steps[max(self.steps)].setup
        alike = [step for step in self.steps.values() if step.setup == setup]
        timed = [step for step in alike if not step.warmup] or alike
        compute = sum(step.compute_seconds for step in timed) / len(timed)
        data = sum(step.data_seconds for step in timed) / len(timed)
        # Warm-up steps bear their share of the pauses, although they are not timed.
        pauses = self.pause_seconds.get(setup, 0.0) / len(alike)
        samples = setup.global_batch_size
        return Throughput(
            setup,
            timed_steps=len(timed),
            p_core=samples / compute,
            p_train=samples / (compute + data),
            p_whole=samples / (compute + data + pauses),
        )


def read_history(path: Path) -> History:
    history = History()
    setup = None
    for event in EventTail(path).read():
        kind = event["event"]
        if kind == "start":
            setup = _setup(event)
        elif kind == "notice" and event["message"] not in history.notices:
            history.notices.append(event["message"])
        elif kind == "step" and setup:
            seconds = event["data_seconds"], event["compute_seconds"]
            warmup = event.get("warmup", False)
            history.steps[event["step"]] = Step(_number(event["loss"]), *seconds, warmup, setup)
        elif kind in ("validation", "checkpoint") and setup:
            history.pause_seconds[setup] = history.pause_seconds.get(setup, 0.0) + event["seconds"]
            if kind == "validation":
                history.val_losses[event["after_step"]] = _number(event["val_loss"])
    return history


def _setup(start: Event) -> Setup | None:
    tags = start["tags"]
    if "device_name" not in tags:  # the attempt failed before it had a device
        return None
    cpu_hosts = tags["hosts"] if tags["device_type"] == "cpu" else None
    hardware = Hardware(tags["device_name"], tags["precision"], tags["ranks"], cpu_hosts)
    batches = tags["global_batch_size"], tags["micro_batch_size"]
    options = tuple(tags.get(key) for key in _SPEED_OPTIONS)
    return Setup(hardware, tags["layout"], tags["hosts"], *batches, options)


def _number(value: float | None) -> float:
    return math.nan if value is None else value
