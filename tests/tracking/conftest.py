import shutil

import pytest
from report.written_run import WrittenRun
from tiny import Tiny
from tracking.stored import Stored

from snakelm.tracking.store import Store


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Made once, because MLflow takes seconds over a new store."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    Store(f"sqlite:///{path}", "unused")
    return path


@pytest.fixture
def stored(tmp_path, monkeypatch, empty_store):
    monkeypatch.chdir(tmp_path)
    return Stored(f"sqlite:///{shutil.copy(empty_store, tmp_path)}")


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))
