"""What happens around the ranks: checks before they start, and the record after they finish."""

import time
from functools import partial
from pathlib import Path

from snakelm.checkpoint.manifest import MANIFEST, Manifest, find_damage, list_checkpoints
from snakelm.config import RunConfig, RunFolder
from snakelm.console import say, warn
from snakelm.data.indexed import TokenFile
from snakelm.data.tokenizer import load_tokenizer
from snakelm.launch.ranks import current_rank
from snakelm.launch.stop import catch_stop_signals
from snakelm.launch.torchrun import run_on_ranks
from snakelm.tracking.events import read_events
from snakelm.tracking.records import Trained
from snakelm.train.job import Job, check_resumable, idle_changes, newest_manifest
from snakelm.train.lock import folder_in_use, try_lock
from snakelm.train.samples import Corpus
from snakelm.train.starting import complete_model


def train(
    run: RunConfig,
    out: Path,
    token_prefix: Path,
    tokenizer: Path,
    started: float | None = None,
    weights: Path | None = None,
) -> bool:
    """Train in `out`, or resume what is there. Returns False if it saved and stopped early.

    `train.max_minutes` counts from the Unix time `started`, or else from now. `weights` is
    the folder that `run.weights` stands for. It is read only if there is no checkpoint yet.
    """
    with catch_stop_signals():
        folder, rank, started = RunFolder(out), current_rank(), started or time.time()
        fingerprint = TokenFile(token_prefix).fingerprint()
        model = complete_model(run, load_tokenizer(tokenizer))
        job = Job(run, folder, token_prefix, fingerprint, tokenizer, model, started, weights)
        corpus = Corpus(job)
        check_resumable(folder, job.settings, fingerprint)

        finished = False
        if rank.count == 1:  # answer at once, without starting any ranks
            with try_lock(folder) as locked:
                if not locked:
                    raise folder_in_use(folder)
                finished = _is_finished(job)
        if not finished:
            finished = run_on_ranks(partial(_work, job), run.parallel.ranks, ["snakelm.train.loop"])
        if finished and rank.index == 0:
            _describe_result(job, corpus).write(folder.trained)
        return finished


def _work(job: Job) -> bool:
    from snakelm.train.loop import train_this_rank

    return train_this_rank(job)


def _is_finished(job: Job) -> bool:
    folder, steps = job.folder, job.run.train.steps
    manifest = newest_manifest(folder)
    if not (manifest and manifest.state and manifest.state.step == steps):
        return False
    events = read_events(folder.events("pretrain"))
    if events and events[-1].get("status") != "finished":
        return False  # killed after its last save: the ranks close the record
    if find_damage(list_checkpoints(folder.checkpoints)[steps], manifest.files.items()):
        return False
    say(f"{folder.root} has had its {steps} steps. Raise train.steps to go on.")
    if notice := idle_changes(folder, job.settings):
        warn(notice)
    return True


def _describe_result(job: Job, corpus: Corpus) -> Trained:
    checkpoint = list_checkpoints(job.folder.checkpoints)[job.run.train.steps]
    state = Manifest.read(checkpoint / MANIFEST).state
    assert state is not None
    return Trained(
        steps=state.step,
        checkpoint=checkpoint.name,
        final_loss=state.loss,
        val_loss=state.val_loss,
        unigram_val_loss=corpus.unigram_loss(state.val_samples),
        parameters=job.architecture.parameters,
        flops_per_sample=job.architecture.flops_per_sample,
        provenance=state.provenance,
    )
