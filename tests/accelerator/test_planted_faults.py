"""Each rule catches a fault that is planted in the product, and that a CPU and gloo forgive."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerator.nccl import Communicator, Deadlock, Mismatch, Operation, Transfer, Wait, replay
from accelerator.strict_device import BrokenRule
from accelerator.workloads import FP32, generate, on_every_rank, run_of, train

from snakelm.infer.cache import Batch
from snakelm.models.layers import Linear
from snakelm.parallel.model import ShardedModel
from snakelm.train.trainer import Trainer

pytestmark = pytest.mark.slow
PIPELINE = {"pipeline": 2}


def before(owner, name, fault):
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *given: (fault(*given[:2]), real(*given))[1])


def in_backward(fault):
    return lambda _, x: x.requires_grad and x.register_hook(lambda g: (fault(g), None)[1])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _, x: x + torch.ones(x.size(-1)), "add.* mixes devices"),
        (lambda _, x: torch.stack([x.sum(), torch.ones(())]), "stack.* mixes devices"),
        (lambda _, x: torch.zeros(()).add_(x.sum()), "add_.* mixes devices"),
        (lambda _, x: torch.ones(3)[x.long()], "index.* mixes devices"),
        (in_backward(lambda gradient: gradient * torch.ones(1)), "mul.* mixes devices"),
        (lambda _, x: bool(x.isnan().any()), "waits inside a step, for a value"),
        (in_backward(lambda gradient: gradient.max().item()), "waits inside a step, for a value"),
        (lambda _, x: x[0, 0].tolist(), "waits inside a step, for a copy"),
        (lambda _, x: torch.ones(3).to(x.device), "waits inside a step, for a copy"),
        (lambda _, x: torch.tensor([1.0], device=x.device), "waits inside a step, for a copy"),
        (lambda _, x: x[[0, 1]], "waits inside a step, for a copy"),
        (lambda _, x: dist.all_reduce(torch.ones(1)), "off the device"),
        (lambda _, x: dist.all_reduce(x.detach().mT), "not contiguous"),
        (lambda _, x: dist.all_reduce(x.detach().clone()), "timed as compute"),
    ],
)
def test_a_fault_in_a_layer(tiny, tmp_path, fault, message):
    with before(Linear, "forward", fault), pytest.raises(BrokenRule, match=message):
        on_every_rank(train, run_of(tiny, "gpt2", {}, FP32), tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda cache, *_: int(cache.positions.max()), "waits inside a step"),
        (lambda cache, *_: cache.positions.cpu(), "waits inside a step"),
        (lambda cache, *_: cache.positions + torch.arange(1), "mixes devices"),
    ],
)
def test_a_fault_in_decoding(tiny, fault, message):
    with before(Batch, "attend", fault), pytest.raises(BrokenRule, match=message):
        on_every_rank(generate, run_of(tiny, "gpt2", {}, FP32))


def test_a_pipeline_whose_sends_and_receives_are_not_batched_deadlocks(tiny, tmp_path):
    def unbatched(*arguments):
        def one_by_one(parts):
            return [part.op(part.tensor, part.peer, part.group) for part in parts]

        with patch.object(dist, "batch_isend_irecv", one_by_one):
            train(*arguments)

    with pytest.raises(Deadlock, match=r"rank 0 in .*source=0(.|\n)*rank 1 in .*source=1"):
        on_every_rank(unbatched, run_of(tiny, "gpt2", PIPELINE, FP32, 2), tmp_path)


def test_ranks_that_use_two_groups_in_opposite_orders_deadlock(tiny, tmp_path):
    def crossed(model):
        groups = [model.mesh.pipeline_ends, model.mesh.pipeline.get_group()]
        for group in groups[:: 1 if model.mesh.rank else -1]:
            dist.all_reduce(torch.zeros(1, device=model.mesh.device), group=group)

    with before(ShardedModel, "_sum_tied_gradients", crossed), pytest.raises(Deadlock):
        on_every_rank(train, run_of(tiny, "gpt2", PIPELINE, FP32), tmp_path)


def test_ranks_that_disagree_on_a_type_are_a_mismatch(tiny, tmp_path):
    def counts(trainer, *_):
        count = torch.zeros(1, device=trainer.mesh.device)
        dist.all_reduce(count.long() if trainer.mesh.rank else count)

    with before(Trainer, "evaluate", counts), pytest.raises(Mismatch, match="int64"):
        on_every_rank(train, run_of(tiny, "gpt2", PIPELINE, FP32), tmp_path)


def program(*batches, communicator=Communicator("all", (0, 1))):  # noqa: B008
    operations = [Operation(communicator, transfers=transfers) for transfers in batches]
    return [*operations, *map(Wait, operations)]


THERE, BACK = Transfer(0, 1, "a"), Transfer(1, 0, "b")


def test_a_batch_is_one_operation_but_two_batches_run_in_order():
    replay([program([THERE, BACK]), program([BACK, THERE])])
    replay([program([THERE, BACK]), program([BACK], [THERE])])
    with pytest.raises(Deadlock):
        replay([program([THERE], [BACK]), program([BACK], [THERE])])


def test_a_batch_does_not_meet_a_single_receive():
    with pytest.raises(Deadlock):
        replay([program([THERE]), program([THERE], communicator=Communicator("pair", (0, 1)))])


def test_a_groups_first_batch_needs_all_of_its_ranks():
    three = Communicator("all", (0, 1, 2))
    with pytest.raises(Deadlock):
        replay([program([THERE], communicator=three), program([THERE], communicator=three), []])


def test_a_receive_must_be_of_the_size_that_is_sent():
    with pytest.raises(Mismatch):
        replay([program([THERE]), program([THERE._replace(payload="other")])])
