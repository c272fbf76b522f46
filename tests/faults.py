"""Things that go wrong inside a rank, or look inside one, at a chosen step."""

import hashlib
import json
import os
import signal
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

from snakelm.checkpoint import saving
from snakelm.models.experts import Router
from snakelm.models.layers import Stage
from snakelm.parallel.context import own_tokens
from snakelm.train import session, verify
from snakelm.train.balancing import LoadBalancer
from snakelm.train.corpora.documents import DocumentCorpus
from snakelm.train.optimizer import ShardedAdamW
from snakelm.train.trainer import Trainer

_train, _verify = session._work, verify._work


@contextmanager
def planted(fault, steps=(), rank=0):
    """Have `fault(trainer)` called on that rank (None for all), before each of `steps`."""
    with patch.object(session, "_work", partial(_train_with, fault, steps, rank)):
        yield


def _train_with(fault, steps, rank, job):
    step = Trainer.step

    def faulty_step(trainer, batches):
        if trainer.state.step + 1 in steps and rank in (None, trainer.mesh.rank):
            fault(trainer)
        return step(trainer, batches)

    with patch.object(Trainer, "step", faulty_step):
        return _train(job)


@contextmanager
def slowed(reading=0.0, forward=(), backward=0.0, updating=0.0):
    """Seconds added to each read of a micro-batch, each of its passes, and each update.

    `forward` has an entry for each rank. A sleep takes as long on a loaded machine as on any.
    """
    with patch.object(
        session, "_work", partial(_train_slowly, reading, forward, backward, updating)
    ):
        yield


def _train_slowly(reading, forward, backward, updating, job):
    def after(seconds, method):
        return lambda *arguments: time.sleep(seconds) or method(*arguments)

    def in_a_pass(module, _, output):
        if isinstance(module, Stage) and forward:
            time.sleep(forward[torch.distributed.get_rank()])
            if output.requires_grad:
                output.register_hook(lambda _: time.sleep(backward))

    with (
        patch.object(DocumentCorpus, "read", after(reading, DocumentCorpus.read)),
        patch.object(ShardedAdamW, "update", after(updating, ShardedAdamW.update)),
        torch.nn.modules.module.register_module_forward_hook(in_a_pass),
    ):
        return _train(job)


def ask_to_stop(trainer):
    os.kill(os.getpid(), signal.SIGUSR1)


def raise_error(trainer):
    raise ValueError("planted")


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(trainer):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(trainer):
    time.sleep(3600)


def slow_the_disk(trainer):
    write = saving.write_pieces
    saving.write_pieces = lambda *arguments: time.sleep(5) or write(*arguments)


def overflow(trainer):
    def once():
        del trainer.optimizer.squared_norm
        trainer.optimizer.shards[-1].gradient.view(-1)[0] = torch.inf
        return ShardedAdamW.squared_norm(trainer.optimizer)

    trainer.optimizer.squared_norm = once


def poison_the_update(trainer):
    def update(*arguments):
        trainer.optimizer.shards[-1].values.fill_(torch.nan)

    trainer.optimizer.update = update


def record_shards(folder, trainer):
    held = [
        [f"{shard.name} {shard.box}", hashlib.sha256(shard.values.numpy().tobytes()).hexdigest()]
        for shard in trainer.model.shards
    ]
    (folder / f"shards-{trainer.mesh.rank}.json").write_text(json.dumps(held))


@contextmanager
def verifying(fault):
    """Have each rank of `verify` run within the context `fault()`."""
    with patch.object(verify, "_work", partial(_verify_with, fault)):
        yield


def _verify_with(fault, twin):
    with fault():
        return _verify(twin)


def without(method):
    """Have `verify` run with a method of ShardedModel left out."""
    return verifying(partial(_leaving_out, method))


def _leaving_out(method):
    return patch(f"snakelm.parallel.model.ShardedModel.{method}", lambda self: None)


def balancing_each_rank_alone():
    def add_up(balancer, joined):
        with patch.object(balancer._mesh, "sum_"):
            over_all_ranks(balancer, joined)

    over_all_ranks = LoadBalancer.add_up
    return patch.object(LoadBalancer, "add_up", add_up)


def choosing_the_least_probable():
    return patch.object(Router, "choose", lambda _, scores: scores.topk(2, largest=False).indices)


def collapsed_routers():
    return patch.object(Router, "choose", lambda _, scores: torch.arange(2).repeat(len(scores), 1))


def collapse_routers(trainer):
    """For `planted`, in a rank's own process: it is not undone."""
    collapsed_routers().start()


def counting_positions_from_0():
    def own(examples, rank, ranks):
        positions = own_tokens(examples, 0, ranks)["positions"]
        return own_tokens(examples, rank, ranks) | {"positions": positions}

    return patch("snakelm.train.trainer.own_tokens", own)
