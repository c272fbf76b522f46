"""What the planner says of a run that has really run, beside what was measured."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from snakelm.config import RunConfig, RunFolder
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.infer.generated import Generated
from snakelm.plan.machine import CPU, find_machine
from snakelm.plan.planner import plan_run
from snakelm.plan.schema import Plan
from snakelm.report.results import Results
from snakelm.report.schema import Compared, Metrics, Prediction

_WHOLE_PROCESS = "Tensors are predicted, and the whole process is measured."
_SETTINGS = {"layout", "nodes", "precision", "attention", "micro_batch_size", "micro_batches"}


def with_prediction(
    metrics: Metrics, results: Results, folder: RunFolder, store: DataStore
) -> Metrics:
    if not (metrics.device or metrics.inference):
        return metrics
    made: Literal["beforehand", "afterwards"] = "afterwards"
    try:
        plan = _plan_what_ran(results, folder, store)
        if (earlier := _earlier_plan(results, folder)) and _same_job(earlier, plan):
            plan, made = earlier, "beforehand"
        figures = dict(_training(plan, metrics))
    except Exception as error:  # whatever fails in the planner, the measurements get their report
        problem = f"This run could not be planned: {str(error) or type(error).__name__}"
        return metrics.model_copy(update={"prediction": Prediction(problem=problem)})
    prediction = Prediction(made=made, figures=figures) if figures else None
    return metrics.model_copy(update={"plan": plan, "prediction": prediction})


def _plan_what_ran(results: Results, folder: RunFolder, store: DataStore) -> Plan:
    setup, generated, profile = results.history.setup, results.generated, results.profile
    per_node = None
    if setup:
        name, on_cpu = setup.hardware.device_name, bool(setup.hardware.cpu_hosts)
        if setup.hosts > 1:
            per_node = math.ceil(setup.hardware.ranks / setup.hosts)
        elif not on_cpu:
            per_node = max(setup.hardware.ranks, results.run.inference.ranks)
    else:
        assert generated
        name = generated.device_name
        on_cpu = bool(profile and "instruction set" in profile.libraries)
    machine = find_machine(CPU if on_cpu else name, folder, per_node=per_node)
    machine = machine.with_earlier_runs(store, before=_first_start(results))
    prompt_tokens = _prompt_tokens(generated) if generated else None
    return plan_run(_as_it_ran(results), machine, store, prompt_tokens=prompt_tokens)


def _first_start(results: Results) -> float:
    """Only step times from before it may calibrate the plan, so never the run's own."""
    return min((attempt.started for attempt in results.history.attempts), default=0.0)


def _as_it_ran(results: Results) -> RunConfig:
    """The run file may leave much to `auto`, and may have changed since."""
    run, setup, generated = results.run, results.history.setup, results.generated
    changes: dict[str, dict[str, Any]] = {}
    if results.architecture:
        changes["model"] = results.architecture.config.model_dump()
    if setup:
        attention, recompute, sequence, _ = setup.options
        changes["parallel"] = setup.parallel.model_dump() | {"sequence": bool(sequence)}
        changes["train"] = {
            "global_batch_size": setup.global_batch_size,
            "micro_batch_size": setup.micro_batch_size,
            "precision": setup.hardware.precision,
            "attention": attention or run.train.attention,
            "recompute": bool(recompute),
        }
    if generated:
        changes["inference"] = generated.model_dump(
            include={"tensor", "pipeline", "dtype", "quantize"}
        ) | {"batch_size": min(run.inference.batch_size, len(generated.samples))}
    return run.replace(**changes)


def _prompt_tokens(generated: Generated) -> int:
    return max(len(sample.prompt_ids) for sample in generated.samples)


def _earlier_plan(results: Results, folder: RunFolder) -> Plan | None:
    """The workflow's, unless it is a guess, or is younger than the training, or knew of it."""
    with suppress(UserError, OSError):
        attempts = results.history.attempts
        if attempts and folder.plan.stat().st_mtime < attempts[-1].started:
            plan, first = Plan.read(folder.plan), _first_start(results)
            corrections = plan.training.corrections if plan.training else []
            knew = any(run.started >= first for each in corrections for run in each.runs)
            if not (knew or (plan.training and plan.training.is_guess)):
                return plan
    return None


def _same_job(earlier: Plan, later: Plan) -> bool:
    """Memory follows from the settings alone, so it gives away those that a plan does not list."""

    def job(plan: Plan) -> object:
        training = plan.training
        settings = training and (training.model_dump(include=_SETTINGS), training.memory.kinds)
        return plan.device.name, plan.flops_per_sample, settings

    return job(earlier) == job(later)


def _compare(predicted: float, measured: float, unlike: str | None = None) -> Compared:
    error = predicted / measured - 1 if measured and not unlike else None
    return Compared(predicted=predicted, measured=measured, error=error, unlike=unlike)


def _training(plan: Plan, metrics: Metrics) -> Iterator[tuple[str, Compared]]:
    planned, train = plan.training, metrics.train
    if not (planned and train and train.p_core and train.global_batch_size):
        return
    yield "samples_per_second", _compare(planned.samples_per_second, train.p_core)
    if train.mfu:  # of the same peak, whichever the plan took
        yield "mfu", _compare(train.mfu * planned.samples_per_second / train.p_core, train.mfu)
    yield "step_seconds", _compare(planned.step_seconds, train.global_batch_size / train.p_core)
    for part, seconds in planned.step_parts if train.step_parts else ():
        if (measured := getattr(train.step_parts, part)) or seconds:
            yield f"{part}_seconds", _compare(seconds, measured)
    if used := train.memory:
        unlike = _WHOLE_PROCESS if used.basis == "host" else None
        yield "peak_bytes", _compare(planned.memory.peak_bytes, max(used.rank_bytes), unlike)
