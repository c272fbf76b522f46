"""What happens around the ranks: checks before they start, and the record after they finish."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from snakelm.checkpoint.detect import find_model
from snakelm.checkpoint.manifest import MANIFEST, Manifest, find_damage, list_checkpoints
from snakelm.checkpoint.sizing import with_context_of
from snakelm.checkpoint.trained import Trained
from snakelm.config import ModelConfig, RunConfig, RunFolder
from snakelm.core.console import say, warn
from snakelm.core.events import read_events
from snakelm.core.ranks import current_rank
from snakelm.core.stop import catch_stop_signals
from snakelm.data.store import with_held_out
from snakelm.data.tokens.indexed import TokenFile, joint_fingerprint
from snakelm.data.tokens.overlap import find_overlap
from snakelm.data.tokens.summary import DataSummary, summarise_data
from snakelm.launch.torchrun import run_on_ranks
from snakelm.tokenizers.tokenizer import load_tokenizer
from snakelm.train.begun import data_version_of
from snakelm.train.corpora import open_corpus
from snakelm.train.corpora.base import Corpus
from snakelm.train.job import (
    Job,
    check_resumable,
    has_finished,
    has_reached,
    idle_changes,
    keys_to_raise,
    newest_manifest,
    split_minimum,
)
from snakelm.train.lock import folder_in_use, try_lock
from snakelm.train.schedule import warmup_notice
from snakelm.train.starting import complete_model
from snakelm.train.used_config import ranges_in, write_used_config

_RANK_IMPORTS = ("snakelm.train.loop", "snakelm.parallel.pipeline", "snakelm.parallel.tensor")


def train(
    run: RunConfig,
    out: Path,
    token_prefix: Path | Sequence[Path],
    tokenizer: Path,
    started: float | None = None,
    weights: Path | None = None,
    timing_only: bool = False,
    when_checked: Callable[[], object] | None = None,
    ceilings: Path | None = None,
) -> bool:
    """Train in `out`, or resume what is there. Returns False if it saved and stopped early.

    `train.max_minutes` counts from the Unix time `started`, or else from now. `weights` is
    the folder that `run.weights` stands for. It is read only if there is no checkpoint yet.
    With `timing_only`, the steps leave their events and nothing else. A blend has a
    `token_prefix` for each of its data sets. `when_checked` is called before anything is written.
    """
    with catch_stop_signals():
        folder, rank, started = RunFolder(out), current_rank(), started or time.time()
        prefixes = [token_prefix] if isinstance(token_prefix, Path) else token_prefix
        files = [TokenFile(prefix) for prefix in prefixes]
        held_out = [TokenFile(prefix) for prefix in with_held_out(run, prefixes)[len(files) :]]
        for tokens in (*files, *held_out):
            tokens.check_damage()
        fingerprint = joint_fingerprint(files)
        model = complete_model(run, load_tokenizer(tokenizer))
        job = Job(run, folder, prefixes[0], fingerprint, tokenizer, model, started, weights)
        job = replace(job, model=_with_whole_context(job), later_prefixes=tuple(prefixes[1:]))
        job = replace(job, data_version=data_version_of(folder))
        job = replace(job, held_out_fingerprint=held_out[0].fingerprint() if held_out else None)
        for tokens in files:
            tokens.check_vocabulary(job.architecture.vocab_size)
        corpus = open_corpus(job)
        run = run.model_copy(update={"train": run.train.in_epochs_of(corpus.training_samples)})
        job = replace(job, run=run, timing_only=timing_only, ceilings=ceilings)
        check_resumable(folder, job.settings, fingerprint)
        if run.train.epochs and rank.index == 0 and (notice := warmup_notice(run.train)):
            warn(notice)
        if when_checked:
            when_checked()

        finished = False
        if rank.count == 1:  # answer at once, without starting any ranks
            with try_lock(folder) as locked:
                if not locked:
                    raise folder_in_use(folder)
                finished = _is_finished(job)
        if not finished:
            finished = run_on_ranks(partial(_work, job), run.parallel.ranks, _RANK_IMPORTS)
        if finished and rank.index == 0 and not timing_only:
            _record_result(job, corpus, files, held_out)
        return finished


def _with_whole_context(job: Job) -> ModelConfig:
    """That of its checkpoints, or else of the weights that it starts from."""
    if manifest := newest_manifest(job.folder):
        return with_context_of(manifest.model, job.model)
    if job.run.weights is None or list_checkpoints(job.folder.checkpoints):
        return job.model
    found = find_model(job.weights or Path(job.run.weights), job.model.model_dump())
    return with_context_of(found.read_config(), job.model)


def _work(job: Job) -> bool:
    from snakelm.train.loop import train_this_rank

    return train_this_rank(job)


def _is_finished(job: Job) -> bool:
    folder, train = job.folder, job.run.train
    manifest = newest_manifest(folder)
    if not (manifest and manifest.state and has_finished(manifest.state, train)):
        return False
    events = read_events(folder.events("pretrain"))
    if events and events[-1].get("status") != "finished":
        return False  # killed after its last save: the ranks close the record
    state = manifest.state
    if find_damage(list_checkpoints(folder.checkpoints)[state.step], manifest.files.items()):
        return False
    done = f"had its {state.step} steps" if state.step == train.steps else "reached its target"
    say(f"{folder.root} has {done}. Raise {keys_to_raise(job.settings, state)} to go on.")
    if notice := idle_changes(folder, job.settings):
        warn(notice)
    return True


def _record_result(
    job: Job, corpus: Corpus, files: Sequence[TokenFile], held_out: Sequence[TokenFile]
) -> None:
    checkpoints, target = list_checkpoints(job.folder.checkpoints), job.run.train.target_rouge1
    checkpoint = checkpoints.get(job.run.train.steps) or checkpoints[max(checkpoints)]
    state = Manifest.read(checkpoint / MANIFEST).state
    assert state is not None
    seen = state.consumed_samples
    begun = [start for start in state.stage_bounds if start < seen]
    sample_tokens = split_minimum(job.run.corpus, job.architecture, job.data_version)
    overlaps = find_overlap(job.run, files, next(iter(held_out), None), sample_tokens)
    summary = summarise_data(job.run, files, corpus.samples_by_data_set, seen, begun, overlaps)
    summary.write(DataSummary.path(job.folder))
    ranges = ranges_in(state, job.folder.events("pretrain"))
    write_used_config(job.folder, job.run, ranges=ranges)
    Trained(
        steps=state.step,
        checkpoint=checkpoint.name,
        final_loss=state.loss,
        val_loss=state.val_loss,
        unigram_val_loss=corpus.unigram_loss(state.val_samples),
        parameters=job.architecture.parameters,
        flops_per_sample=job.architecture.flops_per_sample,
        provenance=state.provenance,
        scores=state.scores,
        reached_target=None if target is None else has_reached(state, target),
        samples=state.samples,
        epochs=job.run.train.epochs,
        step_ranges=ranges,
    ).write(job.folder.trained)
