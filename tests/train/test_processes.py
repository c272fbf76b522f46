"""The `snakelm train` command under signals, kills, a full disk and outside launchers."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import SNAKELM, refused, snakelm, wait_until
from tiny import assert_equivalent, assert_identical, curve, events, saved_steps


@contextmanager
def started(arguments, **options):
    with subprocess.Popen([*SNAKELM, *arguments], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_a_new_step(out, process, since):
    def stepped():
        assert process.poll() is None
        return any(event["time"] > since for event in events(out, "step"))

    wait_until(stepped)


def kill(process, with_ranks):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family if with_ranks else family[:1]:
        with suppress(psutil.NoSuchProcess):
            member.kill()

    def is_alive(member):
        with suppress(psutil.NoSuchProcess):
            return member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1

    wait_until(lambda: not any(map(is_alive, family)), seconds=20)


@pytest.mark.parametrize(
    ("number", "send", "data"),
    [
        (signal.SIGUSR1, os.kill, 2),
        (signal.SIGTERM, os.killpg, 2),
        (signal.SIGTERM, os.kill, 1),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_and_exits_75_and_a_second_trainer_is_refused(tiny, out, number, send, data):
    arguments = tiny.arguments(out, train={"steps": 100_000}, parallel={"data": data})
    with started(arguments) as process:
        wait_for_a_new_step(out, process, since=0)
        assert "another trainer is running" in refused(*arguments)
        send(process.pid, number)
        assert process.wait(60) == 75
    assert saved_steps(out)[-1] == len(curve(out))
    assert len(events(out, "start")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("least_kills", "least_inside_saves", "steps"),
    [(4, 1, 100), pytest.param(20, 5, 300, marks=pytest.mark.soak)],
)
def test_kills_at_random_moments(tiny, tmp_path, out, least_kills, least_inside_saves, steps):
    """Every second kill aims at a save, and every fourth leaves the ranks to end by themselves."""
    settings = {
        "model": {"dropout": 0.1, "hidden_size": 128},
        "train": {"steps": steps, "save_every": 2, "keep_checkpoints": 2},
        "parallel": {"data": 2, "zero": 1},
    }

    def is_saving():
        names = [path.name for path in (out / "checkpoints").glob(".step-*.partial")]
        return any(int(name[6:13]) > max(saved_steps(out), default=0) for name in names)

    chance, kills, inside_saves = random.Random(0), 0, 0
    while kills < least_kills or inside_saves < least_inside_saves:
        since = time.time()
        with started(tiny.arguments(out, **settings)) as process:
            wait_for_a_new_step(out, process, since)
            if kills > 1:  # or on a slow machine all would come before the first checkpoint
                wait_until(lambda: saved_steps(out))
            time.sleep(chance.uniform(0, 0.4))
            if kills % 2:
                wait_until(is_saving, period=0.001)
            kill(process, with_ranks=kills % 4 > 0)
        kills, inside_saves = kills + 1, inside_saves + is_saving()
    assert len(curve(out)) < steps
    tiny.train(out, **settings)
    tiny.train(tmp_path / "unbroken", **settings)
    assert events(out, "start")[-1]["tags"]["resumed_from"] > 0
    assert_identical(out, tmp_path / "unbroken")
    assert not list((out / "checkpoints").glob(".*"))


@pytest.mark.slow
def test_a_full_disk_loses_no_checkpoint(tiny, tmp_path, out):
    """The disk is a tmpfs with room for two checkpoints, in a mount namespace of its own."""
    settings = {"train": {"save_every": 4}, "parallel": {"data": 2, "zero": 1}}
    command = shlex.join([*SNAKELM, *tiny.arguments(out, **settings)])
    out.mkdir()
    script = f'mount -t tmpfs -o size=1300k none "$0"; {command}; s=$?; cp -r "$0" "$1"; exit $s'
    done = subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", script, out, tmp_path / "rescued"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert saved_steps(tmp_path / "rescued") == [4, 8]
    tiny.train(tmp_path / "rescued", **settings)
    tiny.train(tmp_path / "unbroken", **settings)
    assert_identical(tmp_path / "rescued", tmp_path / "unbroken")


LAUNCHERS = {
    "mpirun": [
        *["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "4"],
        *["--mca", "oob_tcp_if_include", "lo", *SNAKELM],
    ],
    "torchrun": [
        *[sys.executable, "-m", "torch.distributed.run", "--standalone"],
        *["--local-addr=127.0.0.1", "--nproc-per-node=4", "-m", "snakelm"],
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_four_ranks_under_an_outside_launcher(tiny, unbroken, out, launcher):
    arguments = tiny.arguments(out, parallel={"data": 2, "tensor": 2, "zero": 1})
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*LAUNCHERS[launcher], *arguments], check=True, timeout=600, env=environment)
    assert [event["tags"]["ranks"] for event in events(out, "start")] == [4]
    assert (out / "trained.json").exists()
    assert_equivalent(out, unbroken)


def test_a_launcher_with_the_wrong_number_of_ranks_is_refused(tiny, out):
    environment = os.environ | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}
    message = refused(*tiny.arguments(out, parallel={"data": 2}), env=environment)
    assert "started 3 ranks, but the layout needs 2" in message


def test_set_takes_several_keys(tiny, out):
    snakelm(*tiny.arguments(out), "--set", "train.steps=2", "train.lr=1e-4")
    assert curve(out, "lr") == [1e-4, 5e-5]
