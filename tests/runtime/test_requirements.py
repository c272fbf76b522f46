"""pyproject.toml names the dependencies. These hold the other lists to it."""

import pytest
import tomllib
import yaml
from packaging.requirements import Requirement

from snakelm.config.paths import shipped_project

ROOT = shipped_project()
CONDA_NAMES = {"pytorch": "torch", "matplotlib-base": "matplotlib", "pyarrow-core": "pyarrow"}


def dependencies(python):
    """A worker, which has Python 3.10, can also serve."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"]
    lines += project["optional-dependencies"]["serve"] if python == "3.10" else []
    needs = map(Requirement, lines)
    machine = {"python_version": python, "platform_machine": "x86_64"}
    return {need.name: need for need in needs if not need.marker or need.marker.evaluate(machine)}


def pins(name):
    *conda, pip = yaml.safe_load((ROOT / "envs" / name).read_text())["dependencies"]
    entries = [entry.replace("==", "=").split("=") for entry in conda + pip["pip"] if "=" in entry]
    return {CONDA_NAMES.get(name, name): version.rstrip(".*") for name, version, *_ in entries}


def test_an_image_gets_what_a_worker_needs_but_torch():
    lines = (ROOT / "containers/requirements.txt").read_text().splitlines()
    listed = {Requirement(line) for line in lines if not line.startswith("#")}
    needed = {need for name, need in dependencies("3.10").items() if name != "torch"}
    assert listed == needed | {Requirement("pip>=23.1")}


@pytest.mark.parametrize(
    ("name", "left_out"), [("worker.yaml", set()), ("host.yaml", {"torch", "gigatoken", "rensa"})]
)
def test_an_environment_pins_each_dependency_within_its_range(name, left_out):
    pinned = pins(name)
    needed = dependencies(pinned["python"])
    assert needed.keys() - pinned.keys() == left_out
    assert [n for n in needed.keys() - left_out if pinned[n] not in needed[n].specifier] == []
