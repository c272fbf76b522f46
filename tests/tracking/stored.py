"""Reading back what reached MLflow."""

import socket
import time
from contextlib import contextmanager

from snakelm.tracking.forward import Forwarder


class Stored:
    def __init__(self, uri):
        from mlflow import MlflowClient

        self.client = MlflowClient(uri)

    def runs(self, name):
        experiment = self.client.get_experiment_by_name("snakelm")
        runs = self.client.search_runs([experiment.experiment_id]) if experiment else []
        return [run for run in runs if run.info.run_name == name]

    def run(self, name):
        (run,) = self.runs(name)
        return run

    def statuses(self, *names):
        return [run.info.status for name in names for run in self.runs(name)]

    def steps(self, name, metric="loss"):
        ids = [run.info.run_id for run in self.runs(name)]
        return sorted(p.step for run in ids for p in self.client.get_metric_history(run, metric))

    def values(self, name, metric="loss"):
        points = self.client.get_metric_history(self.run(name).info.run_id, metric)
        return [point.value for point in sorted(points, key=lambda point: point.step)]


def forwarder(*runs, uri=None):
    return Forwarder({run.folder: run.shared for run in runs}, "snakelm", uri)


@contextmanager
def forwarding(*runs, uri=None):
    live = forwarder(*runs, uri=uri)
    live.start()
    try:
        yield
    finally:
        live.stop()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
