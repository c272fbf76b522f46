"""What each step asks for, without a Slurm to ask."""

import math

import pytest

from snakelm.config import load_run
from snakelm.config.paths import shipped_project
from snakelm.config.points import sweep_points
from snakelm.config.section import read_yaml, validate
from snakelm.config.site import SITE_FILE, SiteConfig
from snakelm.core.errors import UserError
from snakelm.workflow.slurm import commands as slurm
from snakelm.workflow.slurm.commands import Nodes, seconds_of
from snakelm.workflow.slurm.request import request_for
from snakelm.workflow.sweeps import request_for_point


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch):
    monkeypatch.setattr(slurm, "list_nodes", list)


def ask(step, *overrides, name="gpt2_13b", default=None, **site):
    values = read_yaml(shipped_project() / SITE_FILE) | site
    values["nodes"]["default"] |= default or {}
    run = load_run(shipped_project() / f"config/runs/{name}.yaml", overrides)
    return request_for(step, name, run, validate(SiteConfig, values, SITE_FILE), "dcu")


@pytest.mark.parametrize(
    ("step", "nodes", "tasks", "gres"),
    [
        ("preprocess", 1, 1, None),
        ("doctor", 2, 4, "dcu:4"),
        ("pretrain", 24, 4, "dcu:4"),
        ("convert", 1, 1, None),
        ("gemm_profile", 1, 1, "dcu:1"),
        ("inference", 1, 4, "dcu:4"),
        ("evaluate", 1, 4, "dcu:4"),
    ],
)
def test_each_step_of_the_13b_run_asks_for_its_own_devices(step, nodes, tasks, gres):
    asked = ask(step, default={"exclusive": True})
    assert (asked.nodes, asked.tasks_per_node, asked.resources()["gres"]) == (nodes, tasks, gres)
    assert asked.exclusive == (tasks == 4)


def test_evaluation_may_have_a_layout_of_its_own_and_tasks_take_as_long_as_allowed():
    asked = ask("evaluate", "evaluate={data: 4, tensor: 2, tasks: [piqa]}")
    assert (asked.nodes, asked.tasks_per_node) == (2, 4)
    assert ask("evaluate").minutes < asked.minutes == ask("pretrain").minutes


def test_memory_covers_the_copy_that_a_save_makes():
    asked = ask("pretrain")
    assert asked.nodes * asked.memory_mb * 2**20 > 157e9 + 96 * 4e9
    assert ask("inference").minutes < asked.minutes


@pytest.mark.parametrize(
    ("layout", "nodes", "tasks"),
    [("{data: 2}", 1, 2), ("{data: 6}", 2, 3), ("{data: 3, tensor: 2}", 3, 2)],
)
def test_nodes_hold_equal_numbers_of_whole_tensor_groups(layout, nodes, tasks):
    asked = ask("pretrain", f"parallel={layout}")
    assert (asked.nodes, asked.tasks_per_node) == (nodes, tasks)


def test_a_tensor_group_larger_than_a_node_is_refused_unless_the_run_is_placed_elsewhere():
    with pytest.raises(UserError, match=r"parallel.tensor \(8\).*nodes.default.*4 devices"):
        ask("pretrain", "parallel.tensor=8")
    asked = ask("pretrain", "parallel.tensor=8", placement={"runs": {"gpt2_13b": "large"}})
    assert (asked.nodes, asked.resources()["gres"]) == (24, "dcu:8")


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ({"placement": {"runs": {"a": "lrage"}}}, "Did you mean large"),
        ({"default": {"exclude": ["a; reboot"]}}, "nodes.default.exclude"),
        ({"default": {"numa_nodes": [0, 1]}}, "each of the 4 devices"),
        ({"partiton": "a"}, "Did you mean partition"),
    ],
)
def test_a_mistake_in_the_site_file_is_named(site, message):
    with pytest.raises(UserError, match=message):
        ask("pretrain", **site)


@pytest.mark.parametrize(
    ("gres", "name", "count"),
    [
        ("dcu:4", "dcu", 4),
        ("nic:2,dcu:Hygon:4(S:0-3)", "dcu", 4),
        ("gpu:3090:2,gpu:a100:4(S:0,1)", "gpu", 6),
        ("gpu:3090:2,gpu:a100:4", "gpu:3090", 2),
        ("(null)", "dcu", 0),
    ],
)
def test_devices_are_counted_as_sinfo_lists_them(gres, name, count):
    assert Nodes("a", True, 1, 1, 1, 1, gres).devices(name) == count


def test_slurm_durations():
    durations = ["05:07", "01:00:00", "2-03:00:01", "UNLIMITED", "infinite"]
    assert list(map(seconds_of, durations)) == [307, 3600, 183601, math.inf, math.inf]


def ask_for_points(sweep, **site):
    values = validate(SiteConfig, read_yaml(shipped_project() / SITE_FILE) | site, SITE_FILE)
    run = load_run(shipped_project() / "config/runs/gpt2.yaml", [f"sweep={sweep}"])
    return [request_for_point("gpt2", point, values, "dcu") for point in sweep_points(run)]


def test_each_point_of_a_sweep_asks_for_its_layout_on_nodes_of_its_own():
    large = {"runs": {"gpt2": "large"}}
    asked = ask_for_points("{layouts: [1x1, 2x8, 2x2]}", placement=large)
    resources = [[each.resources()[key] for key in ("nodes", "tasks", "gres")] for each in asked]
    assert resources == [[1, 1, "dcu:1"], [2, 16, "dcu:8"], [2, 4, "dcu:2"]]
    assert all("--exclusive" in each.sbatch_options() and each.minutes < 120 for each in asked)
    (shared,) = ask_for_points("{batch_sizes: [2], exclusive: false}")
    assert (shared.nodes, shared.tasks_per_node, shared.exclusive) == (1, 4, False)


def test_a_point_with_more_devices_than_a_node_has_is_refused():
    with pytest.raises(UserError, match=r"2x8-b4 of gpt2 needs 8 devices.*nodes.default.*has 4"):
        ask_for_points("{layouts: [1x4, 2x8]}")
