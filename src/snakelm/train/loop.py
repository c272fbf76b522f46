"""A rank's whole attempt: resume, then step, validate and save until done or told to stop."""

import math
import time
from contextlib import ExitStack
from functools import partial

import torch

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.history import prune, set_aside
from snakelm.checkpoint.manifest import checkpoint_name, list_checkpoints
from snakelm.checkpoint.saving import Saver
from snakelm.core.errors import UserError
from snakelm.core.stop import catch_stop_signals, stop_requested
from snakelm.hardware.device import device_name
from snakelm.kernels.native.library import native_notice
from snakelm.parallel.mesh import open_mesh
from snakelm.parallel.runners import MicroBatch
from snakelm.train.attempt import begin_record, check_same_data, find_checkpoint, restore
from snakelm.train.corpora import open_corpus
from snakelm.train.job import Job, has_finished
from snakelm.train.journal import WARMUP_STEPS, Journal
from snakelm.train.lock import folder_in_use, try_lock
from snakelm.train.meter import Lap, Meter
from snakelm.train.profiling import ProbeSchedule, Tracer, probe_model
from snakelm.train.progress import TrainingProgress, training_peak
from snakelm.train.schedule import last_stable_step
from snakelm.train.starting import companions_of
from snakelm.train.trainer import PREFETCHING_DEVICES, Prefetcher, Trainer
from snakelm.train.used_config import write_used_config
from snakelm.train.validation import Validator
from snakelm.train.watchdog import Watchdog, guard

UNSAVED_MINUTES_AT_SCORING = 5.0
_FROM_PARTS = ("parts", "rank_seconds", "slowest_rank", "slowest_host")  # of a step's event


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
        check_same_data(job, mesh)
        with guard(folder.root / ".failures", mesh) as watchdog:
            watchdog.tick(io=True)
            checkpoint, passed_over = find_checkpoint(folder, mesh)
            trainer, notices = restore(job, mesh, checkpoint)
            journal = Journal()
            if mesh.rank == 0:
                journal = on_first_rank.enter_context(begin_record(job, trainer))
            for notice in passed_over:
                journal.notice(notice)
            for notice in notices:
                journal.notice(notice, step=trainer.state.step + 1)
            return _Loop(job, trainer, journal, watchdog).run()


class _Loop:
    def __init__(self, job: Job, trainer: Trainer, journal: Journal, watchdog: Watchdog) -> None:
        self.job, self.trainer, self.journal, self.watchdog = job, trainer, journal, watchdog
        self.train, self.state, self.mesh = job.run.train, trainer.state, trainer.mesh
        self.corpus = open_corpus(job, self.state.stage_bounds)
        self.read = partial(self.corpus.read, self.corpus.training(self.state.segments))
        if done := self.state.consumed_samples:  # replays a blend's turns, under the I/O timeout
            self.read(range(done - 1, done))
        is_prefetched = self.mesh.device.type in PREFETCHING_DEVICES
        self.prefetcher = Prefetcher(self.read) if is_prefetched else None
        self.meter, self.tracer = Meter(trainer), Tracer(job.run.measure, job.folder, self.mesh)
        self.progress = TrainingProgress(trainer)
        self.batches: list[MicroBatch] = []  # the latest step's
        self.warm_after = self.state.step + WARMUP_STEPS
        first_probe = min(self.warm_after, self.train.steps) if job.run.measure.probe else None
        self.probes = ProbeSchedule(first_probe, job.run.micro_batches)
        self.validator = Validator(job, trainer, self.corpus, journal, watchdog)
        companions = companions_of(job, self.state.step) if self.mesh.rank == 0 else Companions()
        self.saver = Saver(
            job.folder.checkpoints, job.architecture.config, companions, self.mesh.store
        )
        self.saved_at = time.monotonic()
        self.splits_steps = True  # into computing and waiting

    def run(self) -> bool:
        state, train = self.state, self.train
        self.announce()
        setup_seconds = time.time() - self.job.started - self.journal.seconds
        self.journal.emit("basis", setup_seconds=setup_seconds, **self.meter.basis())
        with self.progress, self.meter:
            if self.mesh.rank == 0:
                self.progress.peak = training_peak(self.job, self.trainer)
                self.progress.open_bar()
            self.mesh.barrier()  # all have loaded
            if not self.job.timing_only:
                self.validator.begin()
            stop = False
            while not (stop or has_finished(state, train)):
                stop, save_is_due = self.step()
                self.measure(stop)
                if not self.job.timing_only:
                    self.judge_and_save(stop, save_is_due)
        self.meter.pause()
        if self.tracer.steps:  # the run met its target
            self.end_trace()
        self.journal.emit("memory", **self.meter.memory())

        finished = has_finished(state, train)
        if not finished:
            stopped = (
                "Stopped." if self.job.timing_only else f"Saved step {state.step} and stopped."
            )
            self.journal.say(f"{stopped} Run again to go on.", "result")
        else:
            if skipped := state.step - state.updates:
                self.journal.notice(f"{skipped} of {state.step} steps overflowed and were skipped.")
            loss = "" if state.loss is None else f", to a loss of {state.loss:.3f}"
            self.journal.say(f"Trained {state.step:,} steps{loss}", "result")
        status = "finished" if finished else "stopped"
        self.journal.conclude(status, steps=state.step, loss=state.loss, val_loss=state.val_loss)
        return finished

    def judge_and_save(self, stop: bool, save_is_due: bool) -> None:
        state, train = self.state, self.train
        if self.validator.is_due(stop):
            self.meter.pause()
            self.validator.validate()
        is_last = has_finished(state, train)
        if state.bad_steps >= train.divergence_steps or (is_last and self.ended_badly()):
            self.journal.say_remarks(state.step)
            self.give_up()
        if saves := is_last or stop or (save_is_due and not state.bad_steps):
            self.journal.remark(f"saving checkpoints/{checkpoint_name(state.step)}")
        self.journal.say_remarks(state.step)
        if saves:
            self.save(is_last, wait=is_last or stop)

    def announce(self) -> None:
        kernels, step, architecture = self.trainer.kernels, self.state.step, self.job.architecture
        size = f"{architecture.parameters:,} parameters"
        how = [str(self.mesh.layout), kernels.precision, f"{kernels.attention} attention"]
        if self.trainer.balancer:
            size += f" ({architecture.active_parameters:,} active)"
            how.append(f"experts in a {'grouped matmul' if kernels.grouped_matmul else 'loop'}")
        if self.trainer.is_compiled:
            how.append("compiled")
        self.journal.say(
            f"Training {size} on {device_name(self.mesh.device)}: {', '.join(how)}."
            + (f" Resuming after step {step}." if step else ""),
            "training",
        )
        if notice := self.corpus.too_long_notice():
            self.journal.notice(notice)
        if notice := native_notice(self.mesh.device):
            self.journal.say(notice)
        if self.job.run.measure.trace_steps and self.tracer.absent_ranks:
            self.journal.notice(
                f"No trace of rank {', '.join(map(str, self.tracer.absent_ranks))}: keep "
                f"measure.trace_ranks below {self.mesh.layout.ranks}, the number of ranks."
            )

    def step(self) -> tuple[bool, bool]:
        """Returns whether any rank wants to stop, and whether any wants to save."""
        self.watchdog.tick()
        self.saver.check()
        if self.state.step == self.warm_after and self.job.run.measure.trace_steps:
            self.meter.pause()
            self.tracer.begin(self.state.step + 1)
        self.meter.resume()
        with self.mesh.clock.span("data"):
            self.take_batches()
        result = self.trainer.step(self.batches)
        lap = self.meter.lap()

        rows = self.mesh.table([*self.vote(lap.seconds), *lap.as_row()])
        step, laps = self.state.step, [Lap.from_row(row[2:]) for row in rows]
        if step not in self.tracer.steps:
            self.probes.note_step(step, laps[0].seconds - laps[0].parts["data"])
        if self.mesh.rank == 0:
            data, measured = lap.parts["data"], self.meter.summarise(laps)
            measured |= {"traced": True} if step in self.tracer.steps else {}
            if not all(math.isfinite(each.busy_seconds) for each in laps):
                measured = {key: measured[key] for key in measured if key not in _FROM_PARTS}
                self.note_untimed()
            self.journal.step(step, result, data, lap.seconds - data, **measured)
            self.progress.show(step, result, lap.seconds)
        return any(row[0] for row in rows), any(row[1] for row in rows)

    def note_untimed(self) -> None:
        if self.splits_steps:
            self.journal.notice(
                f"snakelm cannot time communication on PyTorch {torch.__version__}, so the report "
                "will not split a step's time or compare ranks. Throughput and MFU are measured."
            )
        self.splits_steps = False

    def take_batches(self) -> None:
        read = self.meter.counting_padding(self.prefetcher or self.read)
        self.batches = self.trainer.batches(read, first := self.state.consumed_samples)
        if self.prefetcher and self.state.step + 1 < self.train.steps:
            self.prefetcher.expect(self.trainer.positions(first + self.train.global_batch_size))

    def measure(self, stop: bool) -> None:
        """What is measured between steps."""
        step, is_last = self.state.step, has_finished(self.state, self.train)
        if self.tracer.steps and (stop or is_last or step == self.tracer.steps[-1]):
            self.end_trace()
        if self.probe_is_due() and not stop:
            self.meter.pause()
            seconds = probe_model(self.trainer, self.batches[0], self.watchdog.tick)
            if math.isfinite(seconds):
                self.journal.emit("probe", forward_seconds=seconds)
            self.probes.note_probe(seconds)

    def probe_is_due(self) -> bool:
        return self.state.step == self.probes.due_after

    def end_trace(self) -> None:
        self.meter.pause()
        self.watchdog.tick(io=True)
        paths = self.tracer.end(self.state.step)
        self.journal.emit("trace", paths=paths)
        self.journal.say(f"Wrote {', '.join(paths)}. Perfetto and chrome://tracing open it.")

    def ended_badly(self) -> bool:
        losses = [self.state.loss, *([self.state.val_loss] if self.state.val_samples else [])]
        return any(loss is None or loss > self.trainer.diverged_loss for loss in losses)

    def vote(self, step_seconds: float) -> tuple[bool, bool]:
        """Whether this rank wants to stop, and to save. Signals and clocks differ among ranks."""
        train = self.train
        ahead = step_seconds * (1 + self.probe_is_due())  # the probe takes a step at most
        out_of_time = time.time() + ahead + self.saver.seconds > self.job.deadline
        minutes = train.save_every_minutes or math.inf
        if self.validator.scores_after_next_step():  # that is slow, and no signal interrupts it
            minutes = min(minutes, UNSAVED_MINUTES_AT_SCORING)
        overdue = (time.monotonic() - self.saved_at) / 60 > minutes
        step = self.state.step
        is_due = step % train.save_every == 0 or step == last_stable_step(train)
        return stop_requested() or out_of_time, overdue or is_due

    def save(self, is_last: bool, wait: bool) -> None:
        self.meter.pause()
        self.watchdog.tick(io=True)
        state, started = self.state, time.monotonic()
        # Only the next step's loss shows that an update did no harm.
        proven_step = state.step - state.bad_steps - (0 if is_last else 1)
        folder = self.job.folder

        def tidy() -> None:
            keep, stable = self.train.keep_checkpoints, last_stable_step(self.train)
            prune(folder.checkpoints, keep, proven_step, stable)
            write_used_config(folder, self.job.run, ranges=state.step_ranges)

        self.saver.save(self.trainer.optimizer.pieces(), state, then=tidy)
        self.watchdog.tick(io=True)
        if wait:
            self.saver.wait()
        self.mesh.barrier()  # or the wait for a rank that saves slowly would count in the next step
        self.saved_at = time.monotonic()
        if self.trainer.balancer and (load := self.trainer.balancer.recent_load()):
            self.journal.emit("experts", after_step=state.step, **load)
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
            write_used_config(self.job.folder, self.job.run)
        self.mesh.barrier()
        kept = f"The last good checkpoint is {checkpoints[good[-1]]}. " if good else ""
        remedy = "Lower train.lr"
        if self.trainer.kernels.precision == "fp16":
            remedy += ", or set a train.precision with more range than fp16,"
        raise UserError(
            f"training diverged at step {first_bad}: since then the loss or its gradient has been "
            f"infinite, NaN, or far worse than guessing. {kept}{remedy} and run again."
        )
