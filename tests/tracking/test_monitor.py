"""Device monitoring, from stand-ins that print what the vendors' tools do, into a real store."""

import os
import shlex
from functools import partial
from unittest.mock import patch

import pytest
from faults import planted, raise_error
from helpers import wait_until
from tiny import events
from tracking.stored import forwarder

from snakelm.config import load_run
from snakelm.hardware import monitor
from snakelm.hardware.accelerators import find_tools
from snakelm.hardware.visibility import VISIBILITY_VARIABLES
from snakelm.report.schema import Metrics
from snakelm.train import session

DTK_23 = """
==========================System Management Interface ==========================
DCU  Temp   AvgPwr  Fan   Perf    PwrCap  VRAM%  DCU%
0    46.0c  139.0W  0.0%  manual  280.0W   37%   90%
1    31.0c  39.0W   0.0%  manual  280.0W    0%   0%
2    30.0c  201.0W  0.0%  manual  280.0W   80%   100%
=================================End of SMI Log=================================
"""
DTK_26 = """
HCU     Temp     AvgPwr     Perf     PwrCap     VRAM%      HCU%      Dec%      Enc%      Mode
0       46.0C    139.0W     high     800.0W     37%        90.0%     0.0%      0.0%      Normal
"""
ROCM_5 = """
GPU  Temp (DieEdge)  AvgPwr  SCLK     MCLK    Fan    Perf  PwrCap  VRAM%  GPU%
0    46.0c           139.0W  1600Mhz  945Mhz  0.00%  auto  200.0W   37%   90%
"""
ROCM_6 = """
WARNING: AMD GPU device(s) is/are in a low-power state. Check power control/runtime_status
Device  Node  IDs              Temp    Power   Partitions          SCLK   Fan  PwrCap  VRAM%  GPU%
              (DID,     GUID)  (Edge)  (Avg)   (Mem, Compute, ID)
==================================================================================================
0       2     0x74a2,   1017   46.0°C  139.0W  NPS1, SPX, 0        94Mhz  0%   650.0W  37%    90%
"""
NVIDIA = """\
index, uuid, memory.used [MiB], memory.total [MiB], \
utilization.gpu [%], power.draw [W], temperature.gpu
0, GPU-5fd4e6c2, 14800 MiB, 40000 MiB, 90 %, 139.00 W, 46
1, GPU-91ab03d7, 4000 MiB, 40000 MiB, [N/A], [Not Supported], [N/A]
"""
FIRST_DEVICE = {
    "memory_percent": 37,
    "utilization_percent": 90,
    "power_watts": 139,
    "temperature_celsius": 46,
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a stand-in on PATH, in front of tools that answer nothing."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(monitor, "PERIOD_SECONDS", 0.01)
    for name in VISIBILITY_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def install(name, output="", then=""):
        (folder / name).write_text(f"#!/bin/sh\nprintf %s {shlex.quote(output)}\n{then}\n")
        (folder / name).chmod(0o755)

    for name in ("hy-smi", "rocm-smi", "nvidia-smi"):
        install(name, "No driver is loaded\n", "exit 9")
    return install


def read(devices):
    return [reading.figures for tool in find_tools() for reading in tool.read(devices)]


@pytest.mark.parametrize(
    ("tool", "output"),
    [("rocm-smi", DTK_23), ("hy-smi", DTK_26), ("rocm-smi", ROCM_5), ("rocm-smi", ROCM_6)],
    ids=["DTK 23", "DTK 26", "ROCm 5", "ROCm 6"],
)
def test_columns_are_found_by_their_heading(install, tool, output):
    install(tool, output, then="exit 2")
    assert read(1) == [FIRST_DEVICE]


def test_a_figure_that_is_not_offered_is_left_out(install):
    install("nvidia-smi", NVIDIA)
    first, second = read(2)
    assert first == FIRST_DEVICE | {"memory_gb": pytest.approx(15.52, abs=0.01)}
    assert second.keys() == {"memory_gb", "memory_percent"}


@pytest.mark.parametrize(
    ("tool", "masks", "memory"),
    [
        ("hy-smi", {}, [37, 0]),
        ("hy-smi", {"HIP_VISIBLE_DEVICES": "2,0", "CUDA_VISIBLE_DEVICES": "1"}, [80, 37]),
        ("hy-smi", {"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1"}, [80]),
        ("hy-smi", {"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}, [0, 80]),
        ("nvidia-smi", {"CUDA_VISIBLE_DEVICES": "GPU-91ab"}, [10]),
        ("nvidia-smi", {"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_devices_of_other_jobs_are_left_out(install, monkeypatch, tool, masks, memory):
    install(tool, DTK_23 if tool == "hy-smi" else NVIDIA)
    for name, mask in masks.items():
        monkeypatch.setenv(name, mask)
    assert [figures["memory_percent"] for figures in read(2)] == memory


@pytest.mark.slow
def test_curves_arrive_once_through_a_kill_and_a_resume(install, stored, run, tiny, tmp_path):
    calls = tmp_path / "calls"

    def let_it_sample(trainer):
        calls.write_text("")
        wait_until(lambda: len(calls.read_text()) >= 2)  # the first is then in hand
        if trainer.state.step == 5 and not stored.runs("demo"):
            raise_error(trainer)

    settings = {"steps": 8, "save_every": 3}
    with planted(let_it_sample, steps=range(1, 9)):
        install("nvidia-smi", NVIDIA, then=f"echo >> {calls}")
        with pytest.raises(ValueError, match="planted"):
            tiny.train(run.folder.root, train=settings)
        forwarder(run).sync()
        install("nvidia-smi", NVIDIA.replace("139.00", "250.00"), then=f"echo >> {calls}")
        tiny.train(run.folder.root, train=settings)
    forwarder(run).sync()
    forwarder(run).sync()

    assert [event["after_step"] for event in events(run.folder.root, "devices")] == [*range(1, 9)]
    for name in ("memory_gb", *FIRST_DEVICE):
        assert stored.steps("pretrain", f"device_{name}") == [*range(1, 9)]
    assert stored.values("pretrain", "device_power_watts") == [139] * 5 + [250] * 3


def train_on_own_node(work, calls, job):
    """Rank 1 has a node, and a device, of its own."""
    rank = int(os.environ["RANK"])
    os.environ.update(SLURMD_NODENAME=f"node{rank}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(HIP_VISIBLE_DEVICES=str(2 * rank), PATH=f"{calls}/bin:{os.environ['PATH']}")
    with patch.object(monitor, "PERIOD_SECONDS", 0.01):
        return work(job)


def wait_for_a_reading(calls, trainer):
    (own := calls / f"node{trainer.mesh.rank}").write_text("")
    wait_until(lambda: len(own.read_text()) >= 2)


@pytest.mark.slow
def test_every_node_is_covered_and_the_slowest_rank_is_named(install, stored, run, tiny, tmp_path):
    install("hy-smi", DTK_23, then=f"echo >> {tmp_path}/$SLURMD_NODENAME")
    with (
        planted(partial(wait_for_a_reading, tmp_path), steps=range(1, 5), rank=None),
        patch.object(session, "_work", partial(train_on_own_node, session._work, tmp_path)),
    ):
        tiny.train(run.folder.root, train={"steps": 4, "eval_batches": 0}, parallel={"data": 2})
    last = events(run.folder.root, "devices")[-1]
    assert (last["power_watts"], last["memory_percent"]) == (170, 80)
    assert last["temperature_celsius"] == 46
    for step in events(run.folder.root, "step"):
        assert step["rank_seconds"][step["slowest_rank"]] == max(step["rank_seconds"])
        assert step["slowest_host"] == f"node{step['slowest_rank']}"

    run.report(load_run(run.folder.config))
    train = Metrics.read(run.folder.metrics).train
    nodes = [(node.host, node.power_watts, node.temperature_celsius) for node in train.nodes]
    assert nodes == [("node0", 139, 46), ("node1", 201, 30)]
    assert "201 W" in run.folder.report.read_text()
    forwarder(run).sync()
    assert stored.run("demo").data.metrics["node.node1.power_watts"] == 201


def test_readings_of_one_period_are_put_together_and_a_silent_node_holds_up_none():
    collector, reading = monitor.UsageCollector(), {"power_watts": 1}
    steps = ["01", "0", "", "1", "0", "0"]  # the ranks that have a reading
    given = [collector.add([reading if r in step else {} for r in "01"]) for step in steps]
    assert [list(each) for each in given] == [[0, 1], [], [], [0, 1], [], [0]]


def test_training_does_not_wait_for_a_tool_that_hangs(install, tiny, tmp_path):
    hanging = tmp_path / "hanging"
    install("hy-smi", then=f"touch {hanging}; while [ -e {hanging} ]; do sleep 0.1; done")
    try:
        with planted(lambda trainer: wait_until(hanging.exists), steps=[1]):
            assert tiny.train(tmp_path / "out", train={"steps": 3}).steps == 3
    finally:
        hanging.unlink(missing_ok=True)
    assert events(tmp_path / "out", "devices") == []
