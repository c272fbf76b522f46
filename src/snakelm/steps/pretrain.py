"""pretrain: token files to checkpoints."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.checkpoint.trained import Trained
from snakelm.config import RunConfig, RunFolder
from snakelm.core.errors import UserError
from snakelm.core.ranks import current_rank
from snakelm.core.stop import EXIT_STOPPED_EARLY
from snakelm.data.sources.weights import check_weights_source
from snakelm.data.store import DataStore, check_local_inputs, with_held_out
from snakelm.data.tokens.indexed import token_paths
from snakelm.hardware.best_ceilings import CEILINGS_FOLDER
from snakelm.plan.memory import saving_bytes, training_memory
from snakelm.steps.decompress_weights import weights_folder, weights_inputs
from snakelm.steps.preprocess import prepare, token_inputs
from snakelm.steps.registry import RUN, Job, Step
from snakelm.steps.resources import (
    ALL_CORES,
    BASE_MEMORY_GB,
    Resources,
    as_long_as_allowed,
    expected_architecture,
)
from snakelm.steps.settings import training_settings
from snakelm.steps.timing import keep_step_times
from snakelm.steps.vocabulary import check_same_vocabulary
from snakelm.train import train
from snakelm.train.begun import check_same_corpus, record_corpus, store_of
from snakelm.train.job import check_resumable, flat_settings


def run_step(
    run: RunConfig, folder: RunFolder, store: DataStore, timing_only: bool = False
) -> None:
    """It only trains: the steps before it have filled the store."""
    started, store = time.time(), _checked_store(run, folder, store)
    weights = _weights_to_load(run, folder)
    needed = [store.ready_weights(weights)] if weights else []
    for prefix in with_held_out(run, store.token_prefixes(run)):
        needed += token_paths(prefix)
    for path in (*needed, store.tokenizer_of(run)):
        if not path.exists():
            raise UserError(
                f"{path} is missing. Start the workflow again to have it made, after deleting "
                "any other files of that entry of the store."
            )
    _train(run, folder, store, started, store.weights(weights) if weights else None, timing_only)


def prepare_and_train(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    """What `snakelm train` does, which has no workflow to prepare its data."""
    started, store = time.time(), _checked_store(run, folder, store)
    prepare(run, folder, store)
    weights = _weights_to_load(run, folder)
    _train(run, folder, store, started, weights_folder(weights, store) if weights else None)


def _checked_store(run: RunConfig, folder: RunFolder, store: DataStore) -> DataStore:
    """The run's own entries, if it can go on. This comes before a download of an hour."""
    check_resumable(folder, flat_settings(run))
    store = store_of(run, folder, store)
    check_local_inputs(run, with_weights=False, version=store.version)
    check_same_corpus(run, folder)
    return store


def _weights_to_load(run: RunConfig, folder: RunFolder) -> str | None:
    if not run.weights or list_checkpoints(folder.checkpoints):
        return None
    check_weights_source(run.weights)
    return run.weights


def _train(
    run: RunConfig,
    folder: RunFolder,
    store: DataStore,
    started: float,
    weights: Path | None,
    timing_only: bool = False,
) -> None:
    check_same_vocabulary(run, folder, store)
    tokens, tokenizer = store.token_prefixes(run), store.tokenizer_of(run)
    record = None if timing_only else partial(record_corpus, run, folder, store)
    ceilings = store.root.absolute() / CEILINGS_FOLDER
    finished = train(
        run, folder.root, tokens, tokenizer, started, weights, timing_only, record, ceilings
    )
    if current_rank().index == 0:
        keep_step_times(run, folder, store, since=started)
    if not finished:
        raise SystemExit(EXIT_STOPPED_EARLY)


def _inputs(job: Job) -> list[Path]:
    """None for a finished run, which newer copies of its corpus must not put out of date."""
    is_finished = job.folder.trained.exists() and not job.is_stale()
    if is_finished and not job.is_forced:
        return []
    # No rule could make the entries again that a run has kept from an earlier state of the store.
    has_own_entries = store_of(job.run, job.folder, job.store) != job.store
    if has_own_entries and list_checkpoints(job.folder.checkpoints):
        return []
    inputs = [*token_inputs(job), *weights_inputs(job)]
    return [path for path in inputs if not (is_finished and path.exists())]


def _how_it_ended(run: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """`snakelm train` may have gone on. A run that met its target needs no further steps."""
    if not folder.trained.exists():
        return {}
    trained, train = Trained.read(folder.trained), run.train
    target = train.target_rouge1
    is_met = target is not None and trained.scores.get("rouge1", 0.0) >= target
    if trained.reached_target and not is_met:
        return {"train.target_rouge1": trained.scores["rouge1"]}
    if train.epochs:
        return {"train.epochs": train.epochs if is_met else trained.epochs}
    return {"train.steps": max(trained.steps, train.steps) if is_met else trained.steps}


def _memory_gb(run: RunConfig, has_devices: bool) -> float:
    architecture = expected_architecture(run)
    needed = saving_bytes(run, architecture)
    if not has_devices:
        needed += training_memory(run, architecture, "fp32", "plain", "cpu").total_bytes
    return BASE_MEMORY_GB + needed / 1e9


# checkpoints/ is no output, because Snakemake deletes those when a job fails.
STEP = Step(
    run_step,
    place="device",
    outputs=[RUN.trained],
    inputs=_inputs,
    settings=training_settings,
    settings_reached=_how_it_ended,
    resources=Resources(
        threads=ALL_CORES, layouts=("parallel",), memory_gb=_memory_gb, minutes=as_long_as_allowed
    ),
)
