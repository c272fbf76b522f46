import os
import subprocess
import sys

import pytest
from helpers import snakelm


class Folder:
    """A working folder, made by `snakelm init`."""

    def __init__(self, root, store):
        self.root = root
        self.environment = os.environ | {"SNAKELM_DATA_DIR": str(store.root)}
        snakelm("init", root)

    def snakemake(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "snakemake", *arguments],
            cwd=self.root,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1500,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def edit(self, name, old, new):
        path = self.root / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, store):
    return Folder(tmp_path_factory.mktemp("work") / "a folder", store)
