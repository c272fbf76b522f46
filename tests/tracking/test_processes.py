"""Real MLflow servers, and many forwarders at once."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from helpers import SNAKELM, refused, snakelm
from report.written_run import WrittenRun
from tracking.stored import Stored, forwarding, free_port, wait_until

pytestmark = pytest.mark.slow


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server(port):
    with subprocess.Popen([*SNAKELM, "ui", "--port", str(port)]) as process:
        try:
            wait_until(lambda: listening(port), seconds=180)
            yield
        finally:
            process.terminate()
    wait_until(lambda: not listening(port))


def test_a_server_that_stops_midway_gets_each_point_once(stored, run):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": uri}
    run.start()
    run.steps(1, 10)
    with ExitStack() as workflow:
        with server(port):
            workflow.enter_context(forwarding(run, uri=uri))
            wait_until(lambda: len(stored.steps("pretrain")) == 10)
        run.steps(11, 20)
        run.end()
        run.record_training(20)
        run.finish()
    assert uri in refused("sync", env=environment)
    with server(port):
        snakelm("sync", env=environment)
        snakelm("sync", env=environment)
    assert stored.steps("demo") == stored.steps("pretrain") == list(range(1, 21))
    assert stored.statuses("demo", "report") == ["FINISHED"] * 2


def test_eight_processes_share_a_new_store(tmp_path):
    runs = [WrittenRun(tmp_path, f"run{number}") for number in range(8)]
    for run in runs:
        run.train()
    # Each also sends the first run, so that they race for one parent too.
    commands = [[*SNAKELM, "sync", runs[0].folder.root, run.folder.root] for run in runs]
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    assert [process.wait(timeout=600) for process in processes] == [0] * 8
    stored = Stored(f"sqlite:///{tmp_path}/mlflow.db")
    assert len(stored.runs("pretrain")) == 8
    for run in runs:
        assert stored.steps(run.folder.name) == list(range(1, 11))
