"""A rank's whole attempt: resume, then step, validate and save until done or told to stop."""

import math
import os
import platform
import time
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import torch

from snakelm import __version__
from snakelm.checkpoint.history import prune, set_aside
from snakelm.checkpoint.manifest import TrainingState, list_checkpoints
from snakelm.checkpoint.saving import Saver
from snakelm.config import dump_run
from snakelm.data.sampling import extend_segments
from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.launch.stop import catch_stop_signals, stop_requested
from snakelm.models.weights import InitialWeights, WeightSource
from snakelm.parallel.device import device_name, device_type, synchronize
from snakelm.parallel.mesh import Mesh, open_mesh
from snakelm.train.job import FIXED_KEYS, Job, has_finished
from snakelm.train.journal import Journal, open_journal
from snakelm.train.lock import folder_in_use, try_lock
from snakelm.train.resume import find_checkpoint
from snakelm.train.samples import Corpus
from snakelm.train.schedule import decay_steps, learning_rate
from snakelm.train.starting import find_starting_weights
from snakelm.train.trainer import Trainer
from snakelm.train.validation import Validator
from snakelm.train.watchdog import Watchdog, guard

_PROVENANCE = {"image": "SNAKELM_IMAGE", "slurm_job": "SLURM_JOB_ID"}


def train_this_rank(job: Job) -> bool:
    """Returns whether the run reached its last step."""
    run, folder = job.run, job.folder
    with (
        catch_stop_signals(),
        open_mesh(run.parallel, run.train.device, folder.root) as mesh,
        ExitStack() as on_first_rank,
    ):
        refused = mesh.rank == 0 and not on_first_rank.enter_context(try_lock(folder))
        if mesh.sum([refused])[0]:
            raise folder_in_use(folder)
        with guard(folder.root / ".failures", mesh) as watchdog:
            watchdog.tick(io=True)
            trainer, notices = _restore(job, mesh)
            journal = Journal()
            if mesh.rank == 0:
                journal = on_first_rank.enter_context(_begin_record(job, trainer))
            for notice in notices:
                journal.notice(notice)
            return _Loop(job, trainer, journal, watchdog).run()


def _restore(job: Job, mesh: Mesh) -> tuple[Trainer, list[str]]:
    train = job.run.train
    checkpoint, notices = find_checkpoint(job.folder, mesh)
    state = checkpoint.manifest.state if checkpoint else None
    state = state or TrainingState(data_fingerprint=job.data_fingerprint, settings={})
    trainer = Trainer(job.architecture, job.run, mesh, state)
    trainer.model.load(checkpoint or _starting_weights(job, mesh))
    if checkpoint:
        trainer.optimizer.load(checkpoint)

    if checkpoint and state.decay_steps != decay_steps(train) and train.decay != "constant":
        notices.append(
            f"New schedule: the {train.decay} decay now ends at step {decay_steps(train)} instead "
            f"of {state.decay_steps}, so step {state.step + 1} has a learning rate of "
            f"{learning_rate(train, state.step + 1):.3g}."
        )
    if train.precision not in ("auto", trainer.arithmetic.precision):
        notices.append(f"This device has no {train.precision}, so training runs in fp32.")
    wanted = state.consumed_samples + (train.steps - state.step) * train.global_batch_size
    state.segments = extend_segments(state.segments, wanted)
    state.decay_steps, state.settings = decay_steps(train), job.settings
    state.provenance = {
        "snakelm": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "token_files": str(job.token_prefix),
        "data_fingerprint": job.data_fingerprint,
        **{key: os.environ[name] for key, name in _PROVENANCE.items() if name in os.environ},
    }
    return trainer, notices


def _starting_weights(job: Job, mesh: Mesh) -> WeightSource:
    if job.run.weights is None:
        return InitialWeights(job.architecture, job.run.train.seed)
    folder = job.weights or Path(job.run.weights)
    stored = find_starting_weights(folder, job.model, job.tokenizer).open()
    stored.check_weights(mesh.rank, mesh.layout.ranks)
    return stored


def _begin_record(job: Job, trainer: Trainer) -> AbstractContextManager[Journal]:
    run, folder, mesh = job.run, job.folder, trainer.mesh
    folder.trained.unlink(missing_ok=True)  # it would name a checkpoint that may be pruned
    if not folder.config.exists() or folder.config.read_text(encoding="utf-8") != dump_run(run):
        write_text(folder.config, dump_run(run))
    tags = job.settings
    params = {key: tags.pop(key) for key in FIXED_KEYS if key in tags}
    params["parameters"] = job.architecture.parameters
    tags |= {
        "layout": str(run.parallel),
        "device_name": device_name(mesh.device),
        "device_type": device_type(mesh.device),
        "ranks": run.parallel.ranks,
        "hosts": mesh.hosts,
        "precision": trainer.arithmetic.precision,
        "attention": trainer.arithmetic.attention,
        "global_batch_size": run.train.global_batch_size,
        "micro_batch_size": run.micro_batch_size,
        "resumed_from": trainer.state.step,
    }
    return open_journal(folder.events("pretrain"), params, tags)


class _Loop:
    def __init__(self, job: Job, trainer: Trainer, journal: Journal, watchdog: Watchdog) -> None:
        self.job, self.trainer, self.journal, self.watchdog = job, trainer, journal, watchdog
        self.train, self.state, self.mesh = job.run.train, trainer.state, trainer.mesh
        self.corpus = Corpus(job)
        self.read = partial(self.corpus.read, self.corpus.training(self.state.segments))
        self.validator = Validator(job, trainer, self.corpus, journal, watchdog)
        self.saver = Saver(
            job.folder.checkpoints, job.architecture.config, job.tokenizer, self.mesh.store
        )
        self.saved_at = time.monotonic()

    def run(self) -> bool:
        state, train = self.state, self.train
        self.announce()
        self.mesh.barrier()  # all have loaded
        self.validator.begin()
        stop = False
        while not (stop or has_finished(state, train)):
            stop, save_is_due = self.vote(self.step())
            if state.step == train.steps or (state.step % train.eval_every == 0 and not stop):
                self.validator.validate()
            is_last = has_finished(state, train)
            if state.bad_steps >= train.divergence_steps or (is_last and self.ended_badly()):
                self.give_up()
            if is_last or stop or (save_is_due and not state.bad_steps):
                self.save(is_last, wait=is_last or stop)
        self.mesh.barrier()

        finished = has_finished(state, train)
        if not finished:
            self.journal.say(f"Saved step {state.step} and stopped. Run again to go on.")
        elif skipped := state.step - state.updates:
            self.journal.notice(f"{skipped} of {state.step} steps overflowed and were skipped.")
        status = "finished" if finished else "stopped"
        self.journal.conclude(status, steps=state.step, loss=state.loss, val_loss=state.val_loss)
        return finished

    def announce(self) -> None:
        arithmetic, step = self.trainer.arithmetic, self.state.step
        self.journal.say(
            f"Training {self.job.architecture.parameters:,} parameters on "
            f"{device_name(self.mesh.device)}: {self.mesh.layout}, {arithmetic.precision}, "
            f"{arithmetic.attention} attention." + (f" Resuming after step {step}." if step else "")
        )

    def step(self) -> float:
        self.watchdog.tick()
        self.saver.check()
        started = time.perf_counter()
        batches = self.trainer.batches(self.read, self.state.consumed_samples)
        loaded = time.perf_counter()
        result = self.trainer.step(batches)
        synchronize(self.mesh.device)
        finished = time.perf_counter()
        self.journal.step(self.state.step, result, loaded - started, finished - loaded)
        return finished - started

    def ended_badly(self) -> bool:
        losses = [self.state.loss, *([self.state.val_loss] if self.state.val_samples else [])]
        return any(loss is None or loss > self.trainer.diverged_loss for loss in losses)

    def vote(self, step_seconds: float) -> tuple[bool, bool]:
        """Whether to stop, and whether to save. Signals and clocks differ, so any rank decides."""
        train = self.train
        out_of_time = time.time() + step_seconds + self.saver.seconds > self.job.deadline
        minutes_unsaved = (time.monotonic() - self.saved_at) / 60
        stop, save = self.mesh.sum(
            [
                stop_requested() or out_of_time,
                minutes_unsaved > (train.save_every_minutes or math.inf),
            ]
        )
        return bool(stop), bool(save) or self.state.step % train.save_every == 0

    def save(self, is_last: bool, wait: bool) -> None:
        self.watchdog.tick(io=True)
        state, started = self.state, time.monotonic()
        # Only the next step's loss shows that an update did no harm.
        proven_step = state.step - state.bad_steps - (0 if is_last else 1)
        tidy = partial(prune, self.job.folder.checkpoints, self.train.keep_checkpoints, proven_step)
        self.saver.save(self.trainer.optimizer.pieces(), state, then=tidy)
        self.watchdog.tick(io=True)
        if wait:
            self.saver.wait()
        self.saved_at = time.monotonic()
        self.journal.emit("checkpoint", after_step=state.step, seconds=self.saved_at - started)

    def give_up(self) -> None:
        """Stop a diverged run so that the next attempt starts from good weights."""
        self.watchdog.tick(io=True)
        self.saver.wait()
        state, checkpoints = self.state, list_checkpoints(self.job.folder.checkpoints)
        first_bad = state.step - max(state.bad_steps - 1, 0)
        good = [step for step in checkpoints if step < state.step - state.bad_steps]
        self.mesh.barrier()
        if self.mesh.rank == 0:
            for step in checkpoints.keys() - good:
                set_aside(checkpoints[step], "diverged")
        self.mesh.barrier()
        kept = f"The last good checkpoint is {checkpoints[good[-1]]}. " if good else ""
        raise UserError(
            f"training diverged at step {first_bad}: since then the loss or its gradient has been "
            f"infinite, NaN, or far worse than guessing. {kept}Lower train.lr and run again."
        )
