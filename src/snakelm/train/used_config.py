"""The settings that a run's results were made with, by range of steps and as its config.yaml.

Imports no torch.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any

from pydantic import ValidationError

from snakelm.checkpoint.manifest import TrainingState
from snakelm.checkpoint.trained import StepRange, Trained, describe_changes
from snakelm.config import RunConfig, RunFolder, dump_run, load_run
from snakelm.config.points import sweep_table
from snakelm.config.train import SET_BY_EPOCHS
from snakelm.core.errors import UserError
from snakelm.core.events import EventTail
from snakelm.core.files import write_text
from snakelm.train.job import EARLIER_SETTINGS, fixed_keys, newest_manifest

# What the trainer chose where the run file leaves it open.
_CHOSEN = ("device_name", "precision", "attention", "compiled", "micro_batch_size")
_USED_ONCE = ("model.init_std",)

MODEL_SECTIONS = ("model", "weights", "data", "tokenizer", "train", "parallel", "measure")


def ranges_of(folder: RunFolder) -> list[StepRange]:
    """Up to the newest checkpoint. A finished run keeps them when its checkpoints are deleted."""
    manifest, events = newest_manifest(folder), folder.events("pretrain")
    state = manifest.state if manifest else None
    with suppress(UserError):
        trained = Trained.read(folder.trained)
        if state is None or trained.steps > state.step:
            return trained.step_ranges or _ranges_in_events(events, trained.steps)
    return ranges_in(state, events) if state else []


def ranges_in(state: TrainingState, events: Path) -> list[StepRange]:
    """A manifest of version 1 has only its last attempt's settings. The events have the others."""
    if state.step_ranges or not state.step:
        return state.step_ranges
    last = StepRange(first_step=state.step, settings=state.settings)
    return _ranges_in_events(events, state.step) or [last]


def extend_ranges(
    ranges: Sequence[StepRange], step: int, tags: Mapping[str, Any]
) -> list[StepRange]:
    """With `step` as their next. `tags` are those of the attempt's `start` event."""
    settings = {k: v for k, v in tags.items() if _is_setting(k)}
    earlier = {key: value for key, value in EARLIER_SETTINGS.items() if key in settings}
    ranges = [each.model_copy(update={"settings": earlier | each.settings}) for each in ranges]
    last = ranges[-1].settings if ranges else {}
    settings |= {key: last[key] for key in _USED_ONCE if key in last}
    if settings == last:
        return list(ranges)
    return [*ranges, StepRange(first_step=step, settings=settings)]


def _is_setting(key: str) -> bool:
    sections = ("model.", "data.", "train.", "parallel.")
    return key in ("weights", *_CHOSEN) or key.startswith(sections)


def _ranges_in_events(path: Path, last_step: int) -> list[StepRange]:
    ranges: list[StepRange] = []
    tags = None
    for event in EventTail(path).read():
        if event["event"] == "start":
            tags = event["params"] | event["tags"]
        elif tags and event["event"] == "step" and event["step"] <= last_step:
            ranges, tags = extend_ranges(ranges, event["step"], tags), None
    return ranges


def write_used_config(
    folder: RunFolder,
    run: RunConfig,
    just_used: Collection[str] = (),
    ranges: Sequence[StepRange] | None = None,
) -> None:
    ranges = ranges_of(folder) if ranges is None else ranges
    text = dump_run(used_config(folder, run, just_used, ranges))
    if changes := describe_changes(ranges):
        listed = "".join(f"{key}: {values}\n" for key, values in changes.items())
        text = indent(f"These changed during training. Below are the last.\n{listed}", "# ") + text
    if not folder.config.exists() or folder.config.read_bytes() != text.encode():
        write_text(folder.config, text)


def used_config(
    folder: RunFolder, run: RunConfig, just_used: Collection[str], ranges: Sequence[StepRange]
) -> RunConfig:
    """`run` gives the sections that a step has `just_used`, and those that have no result yet."""
    kept = set(MODEL_SECTIONS if ranges or folder.model.exists() else ())
    made = {"inference": folder.generation, "sweep": sweep_table(folder)}
    made |= {"evaluate": folder.evaluation} if run.evaluates else {}
    kept = (kept | {key for key, path in made.items() if path.exists()}) - set(just_used)
    with suppress(UserError):
        before = load_run(folder.config)
        of_model = before if "model" in kept else run
        run = run.model_copy(update={key: getattr(before, key) for key in kept})
        try:
            run.replace()
        except ValidationError:  # the layouts after training are another model's
            later = {"inference": of_model.inference, "evaluate": of_model.evaluate}
            run = run.model_copy(update=later)
    return _with_settings(run, ranges[-1].settings) if ranges and run.trains else run


def _with_settings(run: RunConfig, settings: dict[str, Any]) -> RunConfig:
    """A fixed key cannot have changed, and `settings` also has what the tokenizer made of it."""
    sections: dict[str, dict[str, Any]] = {"model": {}, "train": {}, "parallel": {}}
    fixed = fixed_keys(run.model)
    for name, values in sections.items():
        for key, value in getattr(run, name).model_dump().items():
            if f"{name}.{key}" in fixed:
                values[key] = value
    for flat_key, value in settings.items():
        name, _, key = flat_key.partition(".")
        is_derived = key in SET_BY_EPOCHS and "train.epochs" in settings
        is_known = name in sections and key in type(getattr(run, name)).model_fields
        if is_known and flat_key not in fixed and not is_derived:
            sections[name][key] = value
    checked = {name: type(getattr(run, name))(**values) for name, values in sections.items()}
    return run.model_copy(update=checked)
