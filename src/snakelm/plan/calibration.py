"""Correcting a predicted step by how the same prediction held for the most similar real runs.

Those are predicted again with today's rates, so nothing is corrected twice.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import ne

from snakelm.config import RunConfig
from snakelm.core.errors import UserError
from snakelm.models import architecture_of
from snakelm.plan.machine import Machine
from snakelm.plan.schema import Correction, PlannedParts, TimedRun
from snakelm.plan.step_times import StepTimes
from snakelm.plan.training import StepModel

# A distance is in squared logarithms. At 1 nothing carries over, as at any one of these ratios.
_WIDTH_RATIO, _PARAMETERS_RATIO, _LENGTH_RATIO = 8, 100, 64
_SECONDS_RATIOS = {"communication": 10, "pipeline_idle": 10, "optimizer": 100}  # as predicted
_OTHER_KIND = 0.15  # for each of family, experts and attention
# Settings only decide which runs count most. Else a search would prefer what was never measured.
_SETTING_RATIO, _OTHER_SETTING = 32, 0.05
_SAME = 1e-4  # the distance of a run from its repetition
_MOST_RUNS, _LEAST_WEIGHT = 3, 0.05  # for a part
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Place:
    """Where a model lies among others, or its settings do."""

    logs: tuple[float, ...]
    kinds: tuple[object, ...]

    def distance(self, other: "_Place", other_kind: float) -> float:
        unlike: int = sum(map(ne, self.kinds, other.kinds))
        return math.dist(self.logs, other.logs) ** 2 + other_kind * unlike


def _model_place(run: RunConfig, parameters: int, attention: str) -> _Place:
    model, has_masks = run.model, run.train.document_masks or bool(run.corpus.chat)
    logs = (
        math.log(model.hidden_size, _WIDTH_RATIO),
        math.log(parameters, _PARAMETERS_RATIO),
        math.log(model.seq_length, _LENGTH_RATIO),
    )
    return _Place(logs, (model.family, model.routed_experts > 0, (attention, has_masks)))


def _settings_place(run: RunConfig, nodes: int) -> _Place:
    layout, train = run.parallel, run.train
    axes = (layout.data, layout.expert, layout.context, layout.tensor, layout.pipeline)
    sizes = (*axes, nodes, layout.stages, run.micro_batch_size, run.micro_batches)
    kinds = (layout.zero, layout.sequence, train.recompute, train.optimizer, train.compile)
    logs = tuple(math.log(size, _SETTING_RATIO) for size in sizes)
    return _Place(logs, (*kinds, *(size > 1 for size in axes)))


class _Job:
    """A measured one, whose model is `distance` from the plan's."""

    def __init__(self, times: StepTimes, machine: Machine, distance: float) -> None:
        self.times, self.distance, self._machine = times, distance, machine
        self.place = _settings_place(times.run, times.hosts)

    def shares(self, part: str, run: RunConfig, nodes: int) -> bool:
        """Whether that part of its step is the same kind of work as that of `run`."""
        own = self.times.run
        if part == "optimizer":
            return own.train.optimizer == run.train.optimizer
        if part == "pipeline_idle" and own.parallel.pipeline == 1:
            return False
        spans = (self.times.hosts > 1, own.parallel.ranks > 1)
        return part == "compute" or spans == (nodes > 1, run.parallel.ranks > 1)

    @cached_property
    def predicted(self) -> dict[str, float]:
        run, machine = self.times.run, self._machine
        per_node = math.ceil(run.parallel.ranks / self.times.hosts)
        machine = replace(machine, device=machine.device.model_copy(update={"per_node": per_node}))
        try:
            parts = StepModel(run, architecture_of(run.model), machine).parts(run)
        except UserError:
            return {}
        return {part: seconds for part, seconds in parts if seconds > 0}

    @cached_property
    def log_ratios(self) -> dict[str, float]:
        """Of measured to predicted. What was not predicted at all counts as compute."""
        times, predicted = self.times, self.predicted
        measured = {part: getattr(times.parts, part, 0.0) for part in predicted}
        if not measured["compute"]:
            return dict.fromkeys(predicted, math.log(times.seconds / sum(predicted.values())))
        assert times.parts is not None
        measured["compute"] += times.parts.seconds - sum(measured.values())
        scale = times.seconds / times.parts.seconds
        return {p: math.log(max(scale * measured[p] / predicted[p], 0.01)) for p in predicted}


class Calibration:
    """For the runs that `model` takes: those that differ from this one in their settings alone."""

    def __init__(self, run: RunConfig, model: StepModel) -> None:
        self.model, self._jobs, self._disturbed = model, list[_Job](), list[StepTimes]()
        own = _model_place(run, model.architecture.parameters, model.attention)
        for times in model.machine.step_times:
            if times.run.train.precision != model.precision:
                continue
            place = _model_place(times.run, times.parameters, times.run.train.attention)
            if (distance := own.distance(place, _OTHER_KIND)) >= 1:
                continue
            if times.disturbance:
                self._disturbed.append(times)
            else:
                self._jobs.append(_Job(times, model.machine, distance))

    @property
    def notes(self) -> list[str]:
        named = self._disturbed[:_MOST_NAMED]
        notes = [f"Left out: the steps of {each.name}, since {each.disturbance}." for each in named]
        if more := len(self._disturbed) - len(named):
            notes.append(f"Left out: the steps of {more} more that may have shared their machine.")
        return notes

    def parts(self, run: RunConfig) -> tuple[PlannedParts, list[Correction]]:
        parts = self.model.parts(run)
        if not self._jobs:
            return parts, []
        nodes = self.model.machine.nodes(run.parallel.ranks, run.parallel.tensor)
        own = _settings_place(run, nodes)
        distances = {j: j.distance + own.distance(j.place, _OTHER_SETTING) for j in self._jobs}
        nearest = sorted(distances.items(), key=lambda pair: pair[1])  # of equals, the newest
        corrections: dict[str, Correction] = {}
        for part, seconds in parts:
            alike = [pair for pair in nearest if seconds and pair[0].shares(part, run, nodes)]
            # Stages wait for each other's passes, so a bubble that was not measured follows those.
            compute = corrections.get("compute") if part == "pipeline_idle" and seconds else None
            if correction := _correction(part, seconds, alike, compute):
                corrections[part] = correction
        corrected = {part: each.factor * getattr(parts, part) for part, each in corrections.items()}
        return parts.model_copy(update=corrected), list(corrections.values())


def _correction(
    part: str, seconds: float, nearest: list[tuple[_Job, float]], otherwise: Correction | None
) -> Correction | None:
    """The weighted mean of the jobs' logarithmic errors, each as far as it carries over."""
    similarities: dict[_Job, float] = {}
    weights: dict[_Job, float] = {}
    for job, distance in nearest[: 4 * _MOST_RUNS]:  # each costs a prediction
        if len(weights) < _MOST_RUNS and (predicted := job.predicted.get(part)):
            ratio = _SECONDS_RATIOS.get(part)
            gap = math.log(seconds / predicted, ratio) ** 2 if ratio else 0.0
            if (similarity := 1 - job.distance - gap) > 0:
                similarities[job], weights[job] = similarity, similarity / (distance + gap + _SAME)
    if not weights:
        return otherwise and otherwise.model_copy(update={"part": part})
    least = _LEAST_WEIGHT * sum(weights.values())
    total = sum(weight for weight in weights.values() if weight >= least)
    shares = {
        j: similarities[j] * weight / total for j, weight in weights.items() if weight >= least
    }
    error = sum(share * job.log_ratios[part] for job, share in shares.items())
    if otherwise:
        error += (1 - sum(shares.values())) * math.log(otherwise.factor)
    runs = [
        TimedRun(name=job.times.name, started=job.times.started, weight=share)
        for job, share in shares.items()
    ]
    return Correction(part=part, factor=math.exp(error), runs=runs)
