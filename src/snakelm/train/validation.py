"""Judging the model on held-out samples while it trains."""

import math
import time
from functools import partial

from snakelm.train.job import Job
from snakelm.train.journal import Journal
from snakelm.train.samples import Corpus
from snakelm.train.trainer import Trainer
from snakelm.train.watchdog import Watchdog


class Validator:
    """Every rank makes each call. The results go to the training state and the journal."""

    def __init__(
        self, job: Job, trainer: Trainer, corpus: Corpus, journal: Journal, watchdog: Watchdog
    ) -> None:
        self.job, self.trainer, self.corpus = job, trainer, corpus
        self.journal, self.watchdog = journal, watchdog

    def begin(self) -> None:
        """Before an attempt's first step."""
        if self.job.run.train.eval_batches and not self.corpus.can_validate:
            self.journal.notice("No validation loss: data.split leaves too little text for it.")

    def validate(self) -> None:
        state, train = self.trainer.state, self.job.run.train
        samples = train.eval_batches * train.global_batch_size if self.corpus.can_validate else 0
        state.val_loss, state.val_samples = None, 0
        if not samples:
            return
        started, sums = time.perf_counter(), []
        read = partial(self.corpus.read, self.corpus.validation(samples))
        for first in range(0, samples, train.global_batch_size):
            self.watchdog.tick()
            sums.append(self.trainer.evaluate(read, first))
        losses, targets = zip(*sums, strict=True)
        loss, seconds = sum(losses) / sum(targets), time.perf_counter() - started
        self.journal.emit("validation", after_step=state.step, val_loss=loss, seconds=seconds)
        self.journal.say(f"step {state.step}  validation loss {loss:.4f}")
        state.val_loss, state.val_samples = loss if math.isfinite(loss) else None, samples
