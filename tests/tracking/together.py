"""Eight processes that train and forward to the store at `sys.argv[1]`, from the same moment.

They are forked after the imports, which would otherwise spread their starts over half a minute.
"""

import multiprocessing
import sys
from importlib import import_module
from pathlib import Path

from tiny import Tiny

from snakelm.config import RunFolder
from snakelm.tracking.forward import Forwarder
from snakelm.tracking.store import configure_mlflow


def train_and_forward(tiny, number, uri, gate):
    folder = RunFolder(Path(f"results/run{number}"))
    # Each also sends one earlier run, so that they race for the same parent too.
    forwarder = Forwarder({RunFolder(Path("results/earlier")): {}, folder: {}}, "snakelm", uri)
    gate.wait()
    forwarder.start()
    tiny.train(folder.root, train={"seed": number, "steps": 10})
    forwarder.stop()


if __name__ == "__main__":
    configure_mlflow()
    for module in ("mlflow.store.tracking.sqlalchemy_store", "snakelm.train.loop", "torch._dynamo"):
        import_module(module)
    tiny, forks = Tiny(Path.cwd()), multiprocessing.get_context("fork")
    gate = forks.Barrier(8)
    processes = [
        forks.Process(target=train_and_forward, args=(tiny, number, sys.argv[1], gate))
        for number in range(8)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
