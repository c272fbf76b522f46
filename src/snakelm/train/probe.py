"""Timing the bare model: forward passes on dummy input, without gradients or dropout."""

from collections.abc import Callable
from statistics import median

import torch

from snakelm.parallel.runners import MicroBatch
from snakelm.train.trainer import Trainer

PASSES = 3


def probe_model(trainer: Trainer, like: MicroBatch, tick: Callable[[], None]) -> float:
    """The slowest rank's seconds in its own layers, for one micro-batch. Every rank must call it.

    Waiting for other ranks is left out. No weight, gradient or random state is touched.
    """
    mesh = trainer.mesh
    # A pipeline's schedule takes a whole step's micro-batches or none.
    count = trainer.run.micro_batches if mesh.layout.pipeline > 1 else 1
    batches = [_dummy(like)] * count
    passes = []
    for _ in range(PASSES):
        tick()
        mesh.barrier()
        mesh.clock.start()
        trainer.model.evaluate(batches)
        passes.append(mesh.clock.stop()["compute"] / count)
    return max(mesh.gather(median(passes)))


def _dummy(like: MicroBatch) -> MicroBatch:
    """The same shapes, with one token throughout. Masks and positions stay as they are."""
    tokens, labels = torch.zeros_like(like.tokens), torch.zeros_like(like.labels)
    return MicroBatch(tokens, labels, None, like.extras)
