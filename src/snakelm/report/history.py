"""What pretrain.jsonl says about a training, across all its attempts.

docs/reference/measuring.md defines each figure.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from snakelm.config import ParallelConfig
from snakelm.core.events import Event, EventTail
from snakelm.hardware.mfu import Hardware
from snakelm.hardware.monitor import Usage, combine

FEWEST_STEPS_FOR_SPREAD = 8
_AXES = ("data", "expert", "context", "tensor", "pipeline", "zero", "schedule", "interleave")
_SPEED_OPTIONS = ("attention", "train.recompute", "parallel.sequence", "parallel.schedule")
RANK_STEPS = 1000  # the latest, by which ranks are compared. As many readings stand for a node
ROUTING = ("balance_loss", "max_expert_load", "max_rank_load")  # of a step that was not skipped


@dataclass(frozen=True)
class Setup:
    """Steps are comparable in speed only if they agree on all of this."""

    hardware: Hardware
    layout: str
    hosts: int
    global_batch_size: int
    micro_batch_size: int
    options: tuple[object, ...] = ()  # the values of _SPEED_OPTIONS
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    @property
    def micro_batches(self) -> int:
        """Of one replica, in a step."""
        return self.global_batch_size // (self.micro_batch_size * self.parallel.data)


class Step(NamedTuple):
    loss: float  # NaN where it was not finite
    data_seconds: float
    compute_seconds: float
    warmup: bool
    setup: Setup
    parts: dict[str, float] | None = None  # None where PyTorch lacks the hooks that time them
    padding_share: float = 0.0
    core_wait_seconds: float | None = None
    balance_loss: float | None = None
    max_expert_load: float | None = None
    max_rank_load: float | None = None

    @property
    def seconds(self) -> float:
        return self.data_seconds + self.compute_seconds


@dataclass(frozen=True)
class Throughput:
    """Samples a second on all ranks together, by FlagPerf's definitions."""

    setup: Setup
    timed_steps: int
    p_core: float  # forward, backward and optimizer
    p_train: float  # and fetching data
    p_whole: float  # and validation and checkpoints


class Memory(NamedTuple):
    peak_bytes: int  # on the fullest device or, on CPUs, of all ranks on the fullest host
    total_bytes: int
    rank_bytes: list[int]


@dataclass
class Ranks:
    """Of one attempt, since the next may get other nodes."""

    basis: Event  # FLOP counts, and where each rank ran
    busy: deque[list[float]] = field(default_factory=lambda: deque(maxlen=RANK_STEPS))
    usage: deque[dict[str, Usage]] = field(default_factory=lambda: deque(maxlen=RANK_STEPS))
    expert_loads: deque[Event] = field(default_factory=deque)  # of saves among those steps

    def note_expert_load(self, event: Event) -> None:
        self.expert_loads.append(event)
        while self.expert_loads[0]["after_step"] <= event["after_step"] - RANK_STEPS:
            self.expert_loads.popleft()

    def seconds(self) -> list[float]:
        """Each rank's own work in a step."""
        return [median(series) for series in zip(*self.busy, strict=True)]

    def host(self, rank: int) -> str:
        return str(self.basis["rank_hosts"][rank])

    def nodes(self) -> dict[str, Usage]:
        """By host, in the order of their ranks. One that gave no reading is left out."""
        hosts = dict.fromkeys(self.basis["rank_hosts"])
        usages = {host: combine(each.get(host, {}) for each in self.usage) for host in hosts}
        return {host: usage for host, usage in usages.items() if usage}

    def fullest(self, memory: Event, shares_host: bool) -> Memory:
        peaks, totals = memory["peak_bytes"], memory["total_bytes"]
        places = self.basis["rank_hosts"] if shares_host else range(len(peaks))
        used = dict.fromkeys(places, 0)
        for place, peak in zip(places, peaks, strict=True):
            used[place] += peak
        figures = [(used[place], total) for place, total in zip(places, totals, strict=True)]
        return Memory(*max(figures, key=lambda pair: pair[0] / pair[1]), peaks)


@dataclass
class AttemptTime:
    """How much of an attempt's time went into the result."""

    started: float  # when its record opened
    setup_seconds: float = 0.0  # before that
    kept_seconds: float = 0.0  # after that, until the last work that was not lost
    kept_a_step: bool = False
    lost_a_step: bool = False

    def note(self, event: Event) -> None:
        kind = event["event"]
        if kind == "basis":
            self.setup_seconds = event["setup_seconds"]
        elif kind == "lost":
            self.lost_a_step = True
        elif kind in ("step", "validation", "checkpoint", "end") and not self.lost_a_step:
            self.kept_a_step |= kind == "step"
            self.kept_seconds = event["seconds"] if kind == "end" else event["time"] - self.started

    @property
    def seconds(self) -> float:
        return self.setup_seconds + self.kept_seconds if self.kept_a_step else 0.0


@dataclass
class History:
    steps: dict[int, Step] = field(default_factory=dict)
    val_losses: dict[int, float] = field(default_factory=dict)
    pause_seconds: dict[Setup, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    checkpoint_seconds: dict[Setup, float] = field(default_factory=dict)  # part of the pauses
    probe_seconds: dict[Setup, float] = field(default_factory=dict)  # the fastest
    memories: dict[Setup, Memory] = field(default_factory=dict)
    ranks: dict[Setup, Ranks] = field(default_factory=dict)
    traces: list[str] = field(default_factory=list)
    attempts: list[AttemptTime] = field(default_factory=list)
    # The last of each attempt, by its number. Those of one attempt may cover the same steps.
    expert_loads: dict[int, Event] = field(default_factory=dict)

    @property
    def setup(self) -> Setup | None:
        """That ran the last step. A later attempt that ran none changes nothing."""
        return self.steps[max(self.steps)].setup if self.steps else None

    @property
    def e2e_time(self) -> float | None:
        """Without the time between attempts, or that of work which had to be done again."""
        return sum(attempt.seconds for attempt in self.attempts) or None

    def memory(self) -> Memory | None:
        return self.memories.get(self.setup) if self.setup else None

    def timed_steps(self) -> list[Step]:
        """The last set-up's steps without the warm-up, unless that is all there is."""
        alike = self._alike()
        return [step for step in alike if not step.warmup] or alike

    def _alike(self) -> list[Step]:
        setup = self.setup
        return [step for step in self.steps.values() if step.setup == setup]

    def per_step(self, pauses: dict[Setup, float]) -> float:
        """Warm-up steps bear their share of the pauses, although they are not timed."""
        return pauses.get(self.setup, 0.0) / len(self._alike()) if self.setup else 0.0

    def routing(self, name: str) -> dict[int, float]:
        """One of ROUTING, by the steps that have it."""
        values = {number: getattr(step, name) for number, step in self.steps.items()}
        return {number: value for number, value in values.items() if value is not None}

    def step_parts(self) -> dict[str, float] | None:
        split = [step.parts for step in self.timed_steps() if step.parts]
        if not split:
            return None
        means = {part: fmean([parts[part] for parts in split]) for part in split[-1]}
        return means | {"checkpoint": self.per_step(self.checkpoint_seconds)}

    def core_wait_share(self) -> float | None:
        steps = [step for step in self.timed_steps() if step.core_wait_seconds is not None]
        waited = sum(step.core_wait_seconds or 0 for step in steps)
        return waited / sum(step.seconds for step in steps) if steps else None

    def step_spread(self) -> float | None:
        seconds = [step.seconds for step in self.timed_steps()]
        if len(seconds) < FEWEST_STEPS_FOR_SPREAD:
            return None
        deciles = quantiles(seconds, n=10, method="inclusive")
        return (deciles[-1] - deciles[0]) / median(seconds)

    def throughput(self) -> Throughput | None:
        setup, timed = self.setup, self.timed_steps()
        if setup is None:
            return None
        compute = sum(step.compute_seconds for step in timed) / len(timed)
        data = sum(step.data_seconds for step in timed) / len(timed)
        pauses = self.per_step(self.pause_seconds)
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
    reader = None
    for event in EventTail(path).read():
        kind = event["event"]
        if kind == "start":
            setup = _setup(event)
            reader = _AttemptReader(history, setup) if setup else None
            history.attempts.append(AttemptTime(event["time"]))
        elif kind == "notice" and event["message"] not in history.notices:
            history.notices.append(event["message"])
        elif reader:
            history.attempts[-1].note(event)
            reader.read(event)
    return history


@dataclass
class _AttemptReader:
    history: History
    setup: Setup
    ranks: Ranks | None = None

    def read(self, event: Event) -> None:
        history, setup, kind = self.history, self.setup, event["event"]
        if kind == "step":
            self._read_step(event)
        elif kind == "validation":
            history.val_losses[event["after_step"]] = _number(event["val_loss"])
            if event.get("scores"):
                history.scores[event["after_step"]] = event["scores"]
            if event["after_step"]:  # FlagPerf counts the one before training only in e2e_time
                self._add(history.pause_seconds, event["seconds"])
        elif kind == "checkpoint":
            self._add(history.pause_seconds, event["seconds"])
            self._add(history.checkpoint_seconds, event["seconds"])
        elif kind == "basis":
            self.ranks = Ranks(event)
        elif kind == "probe":
            seconds: float = event["forward_seconds"]
            history.probe_seconds[setup] = min(seconds, history.probe_seconds.get(setup, seconds))
        elif kind == "trace":
            history.traces += [path for path in event["paths"] if path not in history.traces]
        elif kind == "experts":
            history.expert_loads[len(history.attempts)] = event
            if self.ranks:
                self.ranks.note_expert_load(event)
        elif kind == "devices" and self.ranks:
            self.ranks.usage.append(event.get("hosts", {}))
        elif kind == "memory" and self.ranks:
            memory = self.ranks.fullest(event, shares_host=bool(setup.hardware.cpu_hosts))
            history.memories[setup] = max(memory, history.memories.get(setup, memory))

    def _read_step(self, event: Event) -> None:
        history, setup = self.history, self.setup
        untimed = event.get("warmup", False) or event.get("traced", False)
        history.steps[event["step"]] = Step(
            _number(event["loss"]),
            event["data_seconds"],
            event["compute_seconds"],
            untimed,
            setup,
            event.get("parts"),
            event.get("padding_share", 0.0),
            event.get("core_wait_seconds"),
            *map(event.get, ROUTING),
        )
        if self.ranks:
            history.ranks.setdefault(setup, self.ranks)
            if not untimed and "rank_seconds" in event:
                self.ranks.busy.append(event["rank_seconds"])
                history.ranks[setup] = self.ranks

    def _add(self, totals: dict[Setup, float], seconds: float) -> None:
        totals[self.setup] = totals.get(self.setup, 0.0) + seconds


def _setup(start: Event) -> Setup | None:
    tags = start["tags"]
    if "device_name" not in tags:  # the attempt failed before it had a device
        return None
    cpu_hosts = tags["hosts"] if tags["device_type"] == "cpu" else None
    hardware = Hardware(tags["device_name"], tags["precision"], tags["ranks"], cpu_hosts)
    batches = tags["global_batch_size"], tags["micro_batch_size"]
    options = tuple(tags.get(key) for key in _SPEED_OPTIONS)
    axes = {key: tags[f"parallel.{key}"] for key in _AXES if f"parallel.{key}" in tags}
    parallel = ParallelConfig(**axes)
    return Setup(hardware, tags["layout"], tags["hosts"], *batches, options, parallel)


def _number(value: float | None) -> float:
    return math.nan if value is None else value
