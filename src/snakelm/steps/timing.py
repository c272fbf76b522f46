"""After an attempt at training: its step times are kept for later plans."""

import os
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median, quantiles
from typing import Any

from snakelm.config import RunConfig, RunFolder
from snakelm.core.console import warn
from snakelm.core.events import Event, EventTail
from snakelm.core.ranks import current_rank
from snakelm.data.store import DataStore
from snakelm.hardware.cores import usable_cores
from snakelm.models import training_attention
from snakelm.plan.machine import CPU
from snakelm.plan.schema import PlannedParts
from snakelm.plan.step_times import STEP_TIMES_FOLDER, StepTimes
from snakelm.report.evidence import CORE_WAIT_SHARE, SLOW_RANK_FACTOR, STEP_SPREAD

_FEWEST_STEPS, _MOST_STEPS = 2, 1000  # the latest
_UNTIMED = ("warmup", "traced", "skipped")
_TRAIN_KEYS = {"global_batch_size", "recompute", "optimizer", "compile"}


def keep_step_times(run: RunConfig, folder: RunFolder, store: DataStore, since: float) -> None:
    """Of the attempt that began after the Unix time `since`, if one did."""
    if folder.twin_of:
        return
    try:
        if times := _measured(run, folder, since):
            times.keep(store.root / STEP_TIMES_FOLDER)
    except OSError as error:
        warn(f"cannot keep the step times for later plans, in {store.root}: {error.strerror}")


def _measured(run: RunConfig, folder: RunFolder, since: float) -> StepTimes | None:
    start, steps = None, deque[Event](maxlen=_MOST_STEPS)
    for event in EventTail(folder.events("pretrain")).read():
        if event["event"] == "start":
            start = event
            steps.clear()
        elif event["event"] == "step" and not any(map(event.get, _UNTIMED)):
            steps.append(event)
    if start is None or start["time"] < since or len(steps) < _FEWEST_STEPS:
        return None
    facts, parts = start["params"] | start["tags"], None
    cores = _training_cores() if facts["device_type"] == CPU else None
    if split := [step["parts"] for step in steps if "parts" in step]:
        means = {part: fmean(each[part] for each in split) for part in PlannedParts.model_fields}
        parts = PlannedParts(**means)
    # More ranks than cores take turns, which the planner allows for.
    own_wait = max(0, 1 - cores * facts["hosts"] / facts["ranks"]) if cores else 0
    return StepTimes(
        folder=str(folder.root.absolute()),
        started=start["time"],
        device_name=facts["device_name"],
        cores=cores,
        hosts=facts["hosts"],
        parameters=facts["parameters"],
        settings=_as_it_ran(run, facts),
        steps=len(steps),
        seconds=median(step["compute_seconds"] for step in steps),
        parts=parts,
        disturbance=_disturbance(run, steps, own_wait),
    )


def _training_cores() -> int:
    """That the ranks of this host kept busy."""
    threads, cores = os.environ.get("OMP_NUM_THREADS", ""), usable_cores()
    return min(cores, int(threads) * current_rank().local_count) if threads.isdecimal() else cores


def _as_it_ran(run: RunConfig, facts: Event) -> dict[str, Any]:
    """Only what bears on a step's time. A corpus's address may hold a secret."""
    chosen = {key: facts[key] for key in ("precision", "attention", "micro_batch_size")}
    chosen["document_masks"] = training_attention(run).documents and run.model.is_causal
    return {
        "model": run.model.model_dump(mode="json") | {"vocab_size": facts["model.vocab_size"]},
        "data": {"prefix": "tokens"},
        "train": run.train.model_dump(include=_TRAIN_KEYS) | chosen,
        "parallel": run.parallel.model_dump(exclude_defaults=True),
    }


def _disturbance(run: RunConfig, steps: Sequence[Event], own_wait: float) -> str | None:
    """By the limits of the report's findings."""
    seconds = [step["compute_seconds"] for step in steps]
    usual, deciles = median(seconds), quantiles(seconds, n=10, method="inclusive")
    waited = median(step.get("core_wait_seconds") or 0 for step in steps)
    if waited / usual >= own_wait + CORE_WAIT_SHARE:
        return "its ranks waited for CPU cores"
    if (deciles[-1] - deciles[0]) / usual >= STEP_SPREAD:
        return "its steps were unsteady"
    if own_wait or run.parallel.expert > 1:  # then ranks differ by themselves
        return None
    timed = (step["rank_seconds"] for step in steps if "rank_seconds" in step)
    busy = [median(series) for series in zip(*timed, strict=True)]
    width = run.parallel.ranks // run.parallel.pipeline
    for first in range(0, len(busy), width) if width > 1 else ():
        *others, slowest = sorted(busy[first : first + width])
        if slowest > max(SLOW_RANK_FACTOR * median(others), median(others) + usual / 10):
            return "one of its ranks was slow"
    return None
