"""The settings whose change makes a step run again, and the record of those that it last ran with.

Snakemake's own record of parameters is not kept for a job that ends while the workflow is dead.
"""

import json
import math
from pathlib import Path
from typing import Any, Literal

from snakelm.config import RunConfig, RunFolder, dump_run
from snakelm.config.addresses import with_stand_ins
from snakelm.core.files import write_text
from snakelm.data.store import corpus_signature, tokenizer_signature
from snakelm.steps.registry import find_step
from snakelm.train.begun import data_version_of, has_same_corpus
from snakelm.train.job import fixed_keys, flat_settings
from snakelm.train.stages import stage_settings
from snakelm.train.used_config import write_used_config

Start = Literal["workstation", "cluster", "rehearsal"]
CORPUS = "corpus"
# What a step ran with, if its release did not have the key.
_EARLIER: dict[str, Any] = {"export_dtype": None, "evaluate": {}}


def _fixed_settings(run: RunConfig) -> dict[str, Any]:
    """Those that a checkpoint must match. The layout is never among them."""
    fixed = fixed_keys(run.model)
    return {key: value for key, value in flat_settings(run).items() if key in fixed}


def model_settings(run: RunConfig) -> dict[str, Any]:
    own = {k: v for k, v in _fixed_settings(run).items() if not k.startswith(("train.", "data."))}
    return own | {"tokenizer": tokenizer_signature(run.tokenizer)}


def corpus_settings(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    data = corpus_signature(run.data, data_version_of(folder))
    return {"data": data, "tokenizer": tokenizer_signature(run.tokenizer)}


def training_settings(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    if not run.trains:
        return {}
    ending = {f"train.{k}": getattr(run.train, k) for k in ("steps", "epochs", "target_rouge1")}
    stages = stage_settings(run.corpus, math.inf if run.train.epochs else run.train.steps)
    return _fixed_settings(run) | corpus_settings(run, folder) | ending | {"data.stages": stages}


def evaluation_settings(run: RunConfig) -> dict[str, Any]:
    """Only the keys that are set, so that a run from before there was a key stays up to date."""
    return {"evaluate": with_stand_ins(run.evaluate.model_dump(exclude_defaults=True))}


def settings_of(folder: RunFolder, step: str, run: RunConfig) -> dict[str, Any]:
    """As they are recorded. `corpus` is no step, but what the run was last started with."""
    settings = corpus_settings if step == CORPUS else find_step(step).settings
    return json.loads(json.dumps(settings(run, folder))) if settings else {}


def write_request(folder: RunFolder, run: RunConfig) -> None:
    write_used_config(folder, run)
    write_text(folder.requested, dump_run(run))


def record_settings(folder: RunFolder, step: str, settings: dict[str, Any]) -> None:
    if settings:
        write_text(_record(folder, step), json.dumps({"version": 1, "settings": settings}))


def recorded_settings(folder: RunFolder, step: str) -> dict[str, Any]:
    record = _record(folder, step)
    return json.loads(record.read_bytes())["settings"] if record.exists() else {}


def record_start(folder: RunFolder, way: Start) -> None:
    record_settings(folder, "start", {"way": way})


def last_start(folder: RunFolder) -> Start | None:
    """How a workflow last started on this run. Unlike .snakemake/, it stays with the results."""
    return recorded_settings(folder, "start").get("way")


def changed_settings(folder: RunFolder, step: str, run: RunConfig) -> list[str]:
    """A key whose earlier value is unknown is no change: a later release may have added it."""
    before = _EARLIER | recorded_settings(folder, step)
    if step != CORPUS and (reached := find_step(step).settings_reached):
        before |= reached(run, folder)
    return [
        key
        for key, value in settings_of(folder, step, run).items()
        if before.get(key, value) != value and not (key == "data" and has_same_corpus(run, folder))
    ]


def _record(folder: RunFolder, step: str) -> Path:
    return folder.root / ".settings" / f"{step}.json"
