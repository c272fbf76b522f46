import multiprocessing
import time

import faults
import pytest
from tiny import LAYOUT_3D, assert_identical, curve, events, newest, saved_steps, tensors

from snakelm.core.errors import UserError


@pytest.mark.parametrize(
    "layout", [{"pipeline": 2}, pytest.param(LAYOUT_3D, marks=pytest.mark.slow)], ids=str
)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(tiny, tmp_path, layout):
    train = {"precision": "fp16", "initial_loss_scale": 1024.0, "decay": "constant"}
    out = tmp_path / "out"
    tiny.train(out, parallel=layout, train=train | {"steps": 2})
    before = tensors(out)
    with faults.planted(faults.overflow, [3], rank=1):
        tiny.train(out, parallel=layout, train=train | {"steps": 3})
    assert all(values.equal(before[name]) for name, values in tensors(out).items())
    assert [event.get("skipped") for event in events(out, "step")] == [None, None, True]
    state = newest(out).manifest.state
    assert (state.loss_scale, state.updates) == (512, 2)


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tiny, unbroken, out):
    train = {"save_every": 2, "keep_checkpoints": 1, "divergence_steps": 5}
    message = r"diverged at step 7.*last good checkpoint is .*step-0000004"
    with faults.planted(faults.poison_the_update, [6]), pytest.raises(UserError, match=message):
        tiny.train(out, train=train)
    assert curve(out)[6:] == [None] * 5
    assert events(out, "end")[-1]["status"] == "failed"
    assert saved_steps(out) == [4]
    tiny.train(out, train=train)
    assert_identical(out, unbroken)


@pytest.mark.parametrize("lr", [1e3, 1e30])
@pytest.mark.slow
def test_a_wild_learning_rate_is_divergence(tiny, out, lr):
    with pytest.raises(UserError, match=r"^training diverged.*Lower train\.lr"):
        tiny.train(out, parallel={"data": 2}, train={"lr": lr, "steps": 100})
    assert not (out / "trained.json").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.raise_error, r"rank 2 failed first: ValueError\('planted'\)"),
        (faults.die, "rank 2 was killed by SIGKILL"),
        (faults.hang, r"rank 2 hung at .*faults\.py"),
        (faults.freeze, "rank 2 stopped answering"),
    ],
)
@pytest.mark.slow
def test_when_one_of_four_ranks_fails_all_exit_and_it_is_named(tiny, out, fault, message):
    layout = {"data": 2, "pipeline": 2, "timeout_seconds": 15}
    with faults.planted(fault, [4], rank=2), pytest.raises(UserError, match=message):
        tiny.train(out, parallel=layout)
    # The back end's own limit is minutes. This allows the time-out, and the graces that follow it.
    assert time.time() - events(out, "step")[-1]["time"] < 15 + 20
    assert not multiprocessing.active_children()


def test_a_run_that_diverges_just_before_its_end_does_not_count_as_trained(tiny, out):
    tiny.train(out, train={"steps": 3})
    with pytest.raises(UserError, match="diverged"):
        tiny.train(out, train={"steps": 6, "lr": 1e3})
    assert saved_steps(out) == [3]


@pytest.mark.slow
def test_a_save_may_take_longer_than_a_step_and_its_time_is_counted(tiny, out):
    with faults.planted(faults.slow_the_disk, [1], rank=0):
        assert tiny.train(out, parallel={"data": 2, "timeout_seconds": 5}, train={"steps": 2})
    assert events(out, "checkpoint")[-1]["seconds"] > 10
