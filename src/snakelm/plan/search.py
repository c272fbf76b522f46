"""Ranking the settings that fit a number of devices. The global batch stays as it is."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from heapq import heappop, heappush
from itertools import islice, product
from typing import Any, NamedTuple

from pydantic import ValidationError

from snakelm.checkpoint.sizing import architecture_of_run
from snakelm.config import RunConfig
from snakelm.config.model import divisors
from snakelm.config.points import sweep_points
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.models import Architecture
from snakelm.plan.calibration import Calibration
from snakelm.plan.machine import Machine
from snakelm.plan.planner import plan_inference, plan_training
from snakelm.plan.schema import Choice, PlannedParts, Search, TrainingPlan
from snakelm.plan.training import StepModel

Settings = dict[str, dict[str, Any]]

_AXES = ("data", "expert", "context", "tensor", "pipeline")
_OPTIMISM = 0.9  # for what another ZeRO stage or sequence parallelism may gain
_PATIENCE = 10  # the search ends after so many layouts in a row that fit, but rank low
_INTERLEAVES = (2, 3, 4)  # more stages on a rank gain little, and each costs sends and memory
_QUANTIZATIONS = (None, "int8", "int4")  # the most exact first
_NO_ROOM_TO_GENERATE = (
    "Generation fits these devices in no layout. Lower inference.batch_size, or the number or the "
    "length of the prompts."
)


class _Option(NamedTuple):
    axes: tuple[int, int, int, int, int]  # in the order of _AXES
    size: int = 1  # of a micro-batch
    interleave: int = 1
    zero: int = 0
    sequence: bool = False
    recompute: bool = False

    def settings(self, run: RunConfig) -> Settings:
        """Without the axes that its model cannot have."""
        has = {"expert": run.model.routed_experts > 0, "context": not run.model.has_encoder}
        layout: dict[str, Any] = {
            axis: size for axis, size in zip(_AXES, self.axes, strict=True) if has.get(axis, True)
        }
        layout |= {"zero": self.zero, "sequence": self.sequence, "schedule": "1f1b"}
        if self.interleave > 1:
            layout |= {"schedule": "interleaved", "interleave": self.interleave}
        train = {"micro_batch_size": self.size, "recompute": self.recompute}
        return {"parallel": layout, "train": train}


class _Tuned(NamedTuple):
    option: _Option
    plan: TrainingPlan


def search(
    run: RunConfig,
    machine: Machine,
    devices: int | None = None,
    store: DataStore | None = None,
    limit: int = 10,
) -> Search:
    """By default on the run's own number of devices. A run that only generates ranks its layouts.

    Of settings that share their axes' sizes and schedule, only the fastest is a choice.
    """
    architecture, machine = architecture_of_run(run, store), machine.holding(run)
    if not run.trains:
        return _search_inference(run, architecture, machine, devices or run.inference.ranks, limit)
    devices = devices or run.parallel.ranks
    ranking = _Ranking(run, architecture, machine)
    choices = ranking.fastest(_layouts(run, machine, devices), limit)
    generating = _inference_within(run, architecture, machine, devices) if choices else {}
    for choice in choices:
        choice.settings |= generating or {}
    notes = [_NO_ROOM_TO_GENERATE] if generating is None else []
    return Search(devices=devices, tried=ranking.tried, choices=choices, notes=notes)


class _Ranking:
    """A large cluster has some 100,000 settings, and timing one takes milliseconds.

    So layouts are taken in the order of their best case, and each is tuned by a local search.
    """

    def __init__(self, run: RunConfig, architecture: Architecture, machine: Machine) -> None:
        self._run, self._architecture, self._machine = run, architecture, machine
        self._calibration: Calibration | None = None
        self._timed: dict[_Option, tuple[RunConfig, PlannedParts] | None] = {}

    @property
    def tried(self) -> int:
        return sum(map(bool, self._timed.values()))

    def fastest(self, layouts: Iterable[_Option], limit: int) -> list[Choice]:
        bounds = sorted((self._best_case(layout), layout) for layout in layouts)
        found, in_vain = list[_Tuned](), 0
        for bound, layout in bounds:
            is_beaten = len(found) >= limit and bound > found[limit - 1].plan.step_seconds
            if bound == math.inf or is_beaten or in_vain == _PATIENCE:
                break
            if tuned := list(self._each_schedule(layout)):
                found = sorted([*found, *tuned], key=lambda each: each.plan.step_seconds)
                has_gained = any(each in tuned for each in found[: max(limit, _PATIENCE)])
                in_vain = 0 if has_gained else in_vain + 1
        return [Choice(settings=o.settings(self._run), training=plan) for o, plan in found[:limit]]

    def _best_case(self, layout: _Option) -> float:
        """The largest micro-batch's work, and the smallest's pipeline bubble if interleaved."""
        sizes = self._sizes(layout)
        filling = [size for size in sizes if size * layout.axes[-1] <= sizes[-1]] or [1]
        for size in reversed(filling):
            if timed := self._time(layout._replace(size=size)):
                bubble = timed[1].pipeline_idle
                return _OPTIMISM * (timed[1].seconds - bubble + bubble / size / _INTERLEAVES[-1])
        return math.inf

    def _each_schedule(self, layout: _Option) -> Iterator[_Tuned]:
        """The interleaved one takes more memory, so it is tried only where 1F1B fits."""
        _, _, _, tensor, pipeline = layout.axes
        starts = [
            layout._replace(size=size, sequence=sequence)
            for size, sequence in product(self._sizes(layout), (tensor > 1, False))
        ]
        if plain := self._tune(starts):
            yield plain
            if 1 < pipeline <= self._run.model.depth // 2:
                starts = [each._replace(interleave=2) for each in (plain.option, *starts)]
                yield from filter(None, [self._tune(starts)])

    def _tune(self, starts: Iterable[_Option]) -> _Tuned | None:
        """From the first that is valid. Memory is slow to work out, so only gains get that far."""
        best, queue, seen = None, list[tuple[float, _Option]](), set[_Option]()
        coming: Iterable[_Option] = islice(filter(self._time, starts), 1)
        while True:
            for option in coming:
                if option not in seen and (timed := self._time(option)):
                    seen.add(option)
                    heappush(queue, (timed[1].seconds, option))
            if not queue or (best and queue[0][0] >= best.plan.step_seconds):
                return best
            _, option = heappop(queue)
            coming = list(self._leaner(option))
            if plan := self._fitting(option):
                best, coming = _Tuned(option, plan), [*coming, *self._hungrier(option)]

    def _leaner(self, option: _Option) -> Iterator[_Option]:
        """Those with one change that saves memory."""
        data, _, context, tensor, pipeline = option.axes
        smaller = [size for size in self._sizes(option) if size < option.size]
        yield from (option._replace(size=size) for size in smaller[-1:])
        if data * context > 1 and option.zero < (3 if pipeline == 1 else 1):
            yield option._replace(zero=option.zero + 1)
        yield option._replace(sequence=tensor > 1)
        yield option._replace(interleave=min(option.interleave, 2))
        yield option._replace(recompute=True)

    def _hungrier(self, option: _Option) -> Iterator[_Option]:
        """The next size may not suit the schedule, and a sole micro-batch saves accumulating."""
        larger = [size for size in self._sizes(option) if size > option.size]
        yield from (option._replace(size=size) for size in (*larger[:2], *larger[-1:]))
        yield from (option._replace(zero=zero) for zero in range(option.zero))
        yield option._replace(sequence=False)
        yield from (option._replace(interleave=n) for n in _INTERLEAVES if option.interleave > 1)
        yield option._replace(recompute=False)

    def _sizes(self, layout: _Option) -> list[int]:
        return divisors(self._run.train.global_batch_size // layout.axes[0])

    def _time(self, option: _Option) -> tuple[RunConfig, PlannedParts] | None:
        """None if a run file may not have it."""
        if option not in self._timed:
            self._timed[option] = None
            for _, variant in _accepted(self._run, [option.settings(self._run)]):
                self._timed[option] = variant, self._calibrated(variant).parts(variant)[0]
        return self._timed[option]

    def _fitting(self, option: _Option) -> TrainingPlan | None:
        timed = self._time(option)
        plan = plan_training(timed[0], self._calibrated(timed[0])) if timed else None
        return plan if plan and plan.memory.fits else None

    def _calibrated(self, variant: RunConfig) -> Calibration:
        """One serves them all, since all have as many ranks."""
        if self._calibration is None:
            model = StepModel(variant, self._architecture, self._machine)
            self._calibration = Calibration(variant, model)
        return self._calibration


def _layouts(run: RunConfig, machine: Machine, devices: int) -> Iterator[_Option]:
    model = run.model
    for tensor in _tensor_sizes(run, machine, devices):
        heads = 1 if model.has_encoder else math.gcd(model.heads // tensor, model.seq_length)
        for context in divisors(math.gcd(devices // tensor, heads)):
            rest = devices // (tensor * context)
            for data in divisors(math.gcd(rest, run.train.global_batch_size)):
                if rest // data <= model.depth:
                    for expert in divisors(math.gcd(data, model.routed_experts or 1)):
                        axes = (data, expert, context, tensor, rest // data)
                        yield _Option(axes, zero=int(data * context > 1))


def _search_inference(
    run: RunConfig, architecture: Architecture, machine: Machine, devices: int, limit: int
) -> Search:
    """Quantising costs accuracy, so it ranks below all that fits without it.

    Then fewer pipeline stages come first, since in generation they work one at a time.
    """
    options: Iterator[Settings] = (
        {"inference": {"tensor": tensor, "pipeline": devices // tensor, "quantize": quantize}}
        for quantize, tensor in product(_QUANTIZATIONS, _tensor_sizes(run, machine, devices))
    )
    plans = [
        (settings, plan_inference(variant, architecture, machine))
        for settings, variant in _accepted(run, options)
    ]
    plans.sort(key=lambda p: (_QUANTIZATIONS.index(p[1].quantize), p[0]["inference"]["pipeline"]))
    choices = [Choice(settings=each, inference=plan) for each, plan in plans if plan.memory.fits]
    return Search(devices=devices, tried=len(plans), choices=choices[:limit])


def _inference_within(
    run: RunConfig, architecture: Architecture, machine: Machine, devices: int
) -> Settings | None:
    """What must change for generating after training. None if no change makes it fit."""
    own = run.inference
    has_room = own.ranks <= devices and own.tensor <= (machine.device.per_node or devices)
    if has_room and plan_inference(run, architecture, machine).memory.fits:
        return {}
    firsts = [
        choice.settings
        for ranks in divisors(devices)
        for choice in _search_inference(run, architecture, machine, ranks, 1).choices
    ]
    return min(firsts, key=lambda s: _QUANTIZATIONS.index(s["inference"]["quantize"]), default=None)


def _tensor_sizes(run: RunConfig, machine: Machine, devices: int) -> list[int]:
    """Those that split the model, and lie within a node without needing further nodes."""
    return [
        tensor
        for tensor in divisors(devices)
        if tensor <= (machine.device.per_node or devices)
        and machine.nodes(devices, tensor) == machine.nodes(devices, 1)
        and run.model.tensor_parallel_problem(tensor, "tensor") is None
    ]


def _accepted(run: RunConfig, options: Iterable[Settings]) -> Iterator[tuple[Settings, RunConfig]]:
    """The run file's own checks decide, and those of its sweep."""
    for settings in options:
        with suppress(ValidationError, UserError):
            sweep_points(variant := run.replace(**settings))
            yield settings, variant
