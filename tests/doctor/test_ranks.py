"""Examinations of several ranks: sound ones, and ones with a fault."""

import os
import subprocess

import pytest
from doctor import sick
from helpers import SNAKELM
from tracking.stored import free_port

from snakelm.config import dump_run
from snakelm.doctor.options import DoctorOptions, typical_run
from snakelm.doctor.session import run_doctor
from snakelm.hardware.diagnosis import Diagnosis

RUN = typical_run().replace(train={"device": "cpu"})


def examine_two(fault, folder, timeout_seconds=120):
    with sick.on_rank_one(fault):
        return run_doctor(DoctorOptions(RUN, (folder,), timeout_seconds))


def finding(diagnosis, check):
    (found,) = [found for found in diagnosis.findings if found.check == check]
    return found


def srun(arguments, folders, started=None, **variables):
    """As srun starts them on two nodes, each rank in a working folder of its own."""
    per_node, environments = len(folders) // 2, []
    for rank, folder in enumerate(folders[:started]):
        folder.mkdir(exist_ok=True)
        (folder / "run.yaml").write_text(dump_run(RUN))
        slurm = {
            "SLURM_PROCID": rank,
            "SLURM_LOCALID": rank % per_node,
            "SLURM_NODEID": rank // per_node,
            "SLURMD_NODENAME": f"node{rank // per_node}",
            "SLURM_STEP_NUM_TASKS": len(folders),
            "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x2)",
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        environments.append(os.environ | {k: str(v) for k, v in (slurm | variables).items()})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*SNAKELM, *arguments], cwd=folder, env=environment, **pipes)
        for folder, environment in zip(folders, environments, strict=False)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any("Traceback" in output for output in outputs), outputs
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
def test_a_slow_rank_is_named_and_fails_nothing(tmp_path):
    diagnosis = examine_two(sick.slow_matmuls, tmp_path)
    assert diagnosis.passed and diagnosis.slowest_rank == 1
    balance = finding(diagnosis, "balance")
    assert balance.status == "warning" and f"rank 1 on {diagnosis.ranks[1].host}" in balance.message
    assert diagnosis.ranks[0].attention["fp32"] == ["fused", "plain"]
    assert diagnosis.within_node.ranks == 2 and diagnosis.between_nodes is None
    assert diagnosis.storage[0].locks and list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_one_wrong_number_in_a_sum_is_a_failure(tmp_path):
    diagnosis = examine_two(sick.wrong_sums, tmp_path)
    assert not diagnosis.passed and diagnosis.within_node is None
    assert "the sum is wrong (rank 1 on " in finding(diagnosis, "all-reduce").message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "account"),
    [
        (sick.hung_device, "was still trying its arithmetic"),
        (sick.frozen, "stopped answering"),
        (sick.killed, "killed by SIGKILL"),
    ],
)
def test_a_rank_that_breaks_down_is_named(tmp_path, fault, account):
    diagnosis = examine_two(fault, tmp_path, timeout_seconds=10)
    breakdown = finding(diagnosis, "ranks")
    assert not diagnosis.passed and breakdown.remedy
    assert breakdown.message.startswith("rank 1 ") and account in breakdown.message


@pytest.mark.slow
def test_the_job_measures_within_and_between_two_nodes(tmp_path):
    statuses, outputs = srun(["step", "doctor", "run.yaml"], [tmp_path] * 4)
    assert statuses == [0] * 4 and outputs[1:] == [""] * 3
    diagnosis = Diagnosis.read(tmp_path / "doctor.json")
    lines = [*diagnosis.findings, "no check failed: see doctor.json"]
    assert outputs[0] == "".join(f"{line}\n" for line in lines)
    assert [rank.host for rank in diagnosis.ranks] == ["node0", "node0", "node1", "node1"]
    assert (diagnosis.within_node.ranks, diagnosis.between_nodes.ranks) == (2, 4)


@pytest.mark.slow
def test_a_folder_that_each_node_has_for_itself_is_a_failure(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    statuses, outputs = srun(["step", "doctor", "run.yaml"], folders, MASTER_PORT=free_port())
    assert statuses == [1, 0]
    assert "is not shared between rank 0 on node0 and rank 1 on node1" in outputs[0]
    assert not (tmp_path / "a/doctor.json").exists()


@pytest.mark.slow
def test_a_network_interface_that_is_not_there_is_a_failure(tmp_path):
    statuses, outputs = srun(["doctor", "run.yaml"], [tmp_path] * 2, GLOO_SOCKET_IFNAME="nowhere0")
    assert statuses == [1, 1]
    assert "failed connecting" in outputs[0] and "GLOO_SOCKET_IFNAME" in outputs[0]
    assert "arithmetic" in outputs[0]  # what was found before is not lost


@pytest.mark.slow
def test_a_rank_that_never_starts_is_not_waited_for(tmp_path):
    statuses, outputs = srun(["doctor", "--timeout", "2"], [tmp_path] * 2, started=1)
    assert statuses == [1] and "did not meet the other ranks" in outputs[0]
