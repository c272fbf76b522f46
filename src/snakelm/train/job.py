"""A run made ready for training, and whether a folder's checkpoints fit it. Imports no torch."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snakelm.checkpoint.manifest import MANIFEST, Manifest, TrainingState, list_checkpoints
from snakelm.config import DataConfig, ModelConfig, RunConfig, RunFolder, TrainConfig
from snakelm.config.model import Role
from snakelm.config.train import SET_BY_EPOCHS
from snakelm.core.errors import UserError
from snakelm.core.stop import DEADLINE_VARIABLE
from snakelm.data.sources.source import without_secrets
from snakelm.data.store import DATA_VERSION
from snakelm.data.tokens.blending import shares_of
from snakelm.models import Architecture, architecture_of
from snakelm.train.stages import changed_stages, stage_settings

_TOO_LONG = "data.chat.too_long"
# What a run trained with, if its release did not have the key.
EARLIER_SETTINGS = {"parallel.expert": 1, "parallel.context": 1} | {
    f"train.{key}": TrainConfig.model_fields[key].default
    for key in (
        "document_masks",
        "z_loss",
        "balance_loss",
        "optimizer",
        "muon_momentum",
        "muon_epsilon",
    )
}


@dataclass(frozen=True)
class Job:
    run: RunConfig
    folder: RunFolder
    token_prefix: Path
    data_fingerprint: str
    tokenizer: Path
    model: ModelConfig  # the run's, with its vocabulary's size and its whole context
    started: float
    weights: Path | None = None  # the folder of a model to start from
    timing_only: bool = False  # nothing is saved
    later_prefixes: tuple[Path, ...] = ()  # of the data sets that a blend has after its first
    data_version: int = DATA_VERSION  # that the run began with, which decides its splits
    held_out_fingerprint: str | None = None
    ceilings: Path | None = None  # the folder of the best ones, for the MFU of the training line

    @property
    def token_prefixes(self) -> tuple[Path, ...]:
        return self.token_prefix, *self.later_prefixes

    @property
    def deadline(self) -> float:
        """The run's own budget, or what a cluster job's time limit leaves."""
        budget = self.started + 60 * (self.run.train.max_minutes or math.inf)
        return min(budget, float(os.environ.get(DEADLINE_VARIABLE, math.inf)))

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.model)

    @property
    def held_out_key(self) -> str:
        return f"data.{self.run.corpus.validation_key}"

    @property
    def settings(self) -> dict[str, Any]:
        derived = {f"train.{key}": getattr(self.run.train, key) for key in SET_BY_EPOCHS}
        if self.held_out_fingerprint:
            derived[f"{self.held_out_key}_fingerprint"] = self.held_out_fingerprint
        return flat_settings(self.run) | derived | {"model.vocab_size": self.model.vocab_size}


def fixed_keys(model: ModelConfig) -> list[str]:
    """The settings that a checkpoint depends on. All others may change when a run resumes."""
    own = (f"model.{key}" for key in model.fixed_keys())
    data = "data.split", "data.blend.weights", _TOO_LONG
    return [*own, *data, "train.seed", "train.optimizer", "weights"]


def split_minimum(data: DataConfig, architecture: Architecture, data_version: int) -> int:
    """`split_corpus`'s `sample_tokens`. The first version never split inside a document.

    Nor are pairs split so, whose T5 may have targets too short to have a `text_length`.
    """
    return 0 if data.records or data_version == 1 else architecture.text_length


def has_finished(state: TrainingState, train: TrainConfig) -> bool:
    return state.step >= train.steps or has_reached(state, train.target_rouge1)


def has_other_held_out(before: dict[str, Any], job: Job) -> bool:
    content = f"{job.held_out_key}_fingerprint"
    key = content if content in before else job.held_out_key
    return before.get(key) != job.settings.get(key)


def has_reached(state: TrainingState, target_rouge1: float | None) -> bool:
    """The weights that a run starts from may score well, but they are not its result."""
    if target_rouge1 is None or not 0 < state.step == state.scored_step:
        return False
    return state.scores.get("rouge1", 0.0) >= target_rouge1


def flat_settings(run: RunConfig) -> dict[str, Any]:
    """What bears on training, as in {"train.steps": 200}. Unset keys are left out."""
    sections = run.model_dump(include={"model", "train", "parallel"}, exclude_none=True)
    flat = {f"{name}.{key}": v for name, values in sections.items() for key, v in values.items()}
    shares = run.data.split_shares if run.data else []
    split = ",".join(f"{share / sum(shares):g}" for share in shares)
    if run.data and run.data.validation_source:
        flat[f"data.{run.data.validation_key}"] = without_secrets(run.data.validation_source)
    if run.data and run.data.chat:
        flat[_TOO_LONG] = run.data.chat.too_long
    if run.data and len(weights := run.data.weights) > 1:
        flat["data.blend.weights"] = ",".join(map(str, shares_of(weights)))
        flat |= stage_settings(run.data)
    return flat | {"data.split": split, "weights": run.weights or "random"}


def newest_manifest(folder: RunFolder) -> Manifest | None:
    """The newest that can be read. Damage is dealt with when the ranks resume."""
    for checkpoint in reversed(list_checkpoints(folder.checkpoints).values()):
        if manifest := Manifest.read_if_sound(checkpoint / MANIFEST):
            return manifest
    return None


def check_resumable(
    folder: RunFolder, settings: dict[str, Any], data_fingerprint: str | None = None
) -> None:
    """Refuse, by name, what would make the folder's checkpoints unusable."""
    manifest = newest_manifest(folder)
    if manifest is None:
        return
    if manifest.state is None:
        raise UserError(f"{folder.checkpoints} holds weights without a training state")
    state = manifest.state
    fixed = fixed_keys(manifest.model)
    if "train.epochs" in settings:  # which are counted in steps, so these must keep their size
        fixed.append("train.global_batch_size")
    before = EARLIER_SETTINGS | state.settings
    before["model.max_positions"] = manifest.model.context_length
    if settings.get("model.family") == manifest.model.family:  # settings leave out what is unset
        shape = manifest.model.keys_of(Role.SHAPE, Role.POSITIONS)
        unset, stored = (
            {f"model.{key}": "unset" for key in shape},
            manifest.model.model_dump(exclude_none=True),
        )
        before = unset | {f"model.{key}": stored[key] for key in shape if key in stored} | before
        settings = unset | settings
    changes = [
        f"{key} is now {settings[key]}, but was {before[key]}"
        for key in fixed
        if key in settings and key in before and settings[key] != before[key]
    ]
    changes += changed_stages(settings, state)
    if data_fingerprint not in (None, state.data_fingerprint):
        changes.append("data or tokenizer now gives other tokens than before")
        if state.data_version < DATA_VERSION:
            changes[-1] += (
                " (if you changed neither, this release reads them differently. Name the earlier "
                f"token files, {state.provenance.get('token_files')}, as data.prefix, and a copy "
                "of a checkpoint's tokenizer.json as tokenizer.file. A run on pairs needs the "
                "earlier release)"
            )
    if (steps := _steps_wanted(settings, state)) < state.step:
        length = f"train.steps is {steps}"
        if epochs := settings.get("train.epochs"):
            length = f"train.epochs ({epochs}) makes {steps} steps"
        changes.append(f"{length}, but {state.step} are done")
    if changes:
        raise cannot_resume(folder, changes)


def _steps_wanted(settings: dict[str, Any], state: TrainingState) -> float:
    """Without the token files, only an earlier attempt knows how long an epoch is."""
    if "train.steps" in settings:
        return settings["train.steps"]
    if "train.epochs" in state.settings:
        return settings["train.epochs"] * state.settings["train.eval_every"]
    return math.inf


def keys_to_raise(settings: dict[str, Any], state: TrainingState) -> str:
    """The keys to raise for a finished run to train further."""
    keys = []
    if has_reached(state, settings.get("train.target_rouge1")):
        keys.append("train.target_rouge1")
    if state.step >= _steps_wanted(settings, state):
        keys.append("train.epochs" if "train.epochs" in settings else "train.steps")
    return " and ".join(keys)


def cannot_resume(folder: RunFolder, changes: list[str]) -> UserError:
    return UserError(
        f"cannot go on from the checkpoints in {folder.checkpoints}: {'; '.join(changes)}. "
        "Undo the change, or train under another name. Nothing was deleted."
    )


def idle_changes(folder: RunFolder, settings: dict[str, Any]) -> str | None:
    """A notice for someone who edited a finished run and may expect it to train again."""
    manifest = newest_manifest(folder)
    if not (manifest and manifest.state and (keys := keys_to_raise(settings, manifest.state))):
        return None
    before = EARLIER_SETTINGS | manifest.state.settings
    changed = [key for key, value in settings.items() if before.get(key, value) != value]
    if not changed:
        return None
    return (
        f"{folder.root} is fully trained, so changing {', '.join(changed)} affects only further "
        f"steps. Raise {keys}, or train under another name."
    )
