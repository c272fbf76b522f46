import sys

import pytest
from slurm_lab import slurm_lab
from working_folder import Folder


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with slurm_lab(tmp_path_factory.mktemp("slurm")) as lab:
        yield lab


@pytest.fixture
def folder(lab, tmp_path, store):
    """A working folder on the lab's login node."""
    yield Folder(tmp_path / "work", store, [*lab.inside, sys.executable], lab.variables)
    lab.cancel_all()
