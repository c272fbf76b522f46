"""A job's view of itself: its nodes, its remaining time, and going back into the queue."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snakelm.config.nodes import NodeClass
from snakelm.config.site import SiteConfig
from snakelm.core.ranks import DEVICE_VARIABLE
from snakelm.core.stop import DEADLINE_VARIABLE
from snakelm.workflow.slurm.commands import seconds_of, show, slurm

_STRAGGLER_SECONDS = 120  # from the first rank's exit until srun ends the others
_BIND = 'nodes=($0); node=${nodes[SLURM_LOCALID]}; exec numactl -N "$node" --preferred="$node" "$@"'


def resubmit_note(job_id: str) -> Path:
    """A job leaves this when it has earned another attempt, in case it cannot requeue itself."""
    return Path(".snakemake/snakelm/resubmit", job_id)


@dataclass(frozen=True)
class Allocation:
    id: str
    attempt: int
    node_list: str
    nodes: int
    tasks: int
    cpus_per_task: int
    limit_seconds: float
    end: float  # Unix time

    @classmethod
    def current(cls) -> "Allocation":
        job = show("job", os.environ["SLURM_JOB_ID"])
        limit = seconds_of(job["TimeLimit"])
        return cls(
            id=job["JobId"],
            attempt=int(job["Restarts"]) + 1,
            node_list=job["NodeList"],
            nodes=int(job["NumNodes"]),
            tasks=int(job["NumTasks"]),
            cpus_per_task=int(job["CPUs/Task"]),
            limit_seconds=limit,
            end=time.time() + limit - seconds_of(job["RunTime"]),
        )

    def __str__(self) -> str:
        return f"job {self.id}, attempt {self.attempt}, {self.tasks} task(s) on {self.node_list}"

    def deadline(self, margin_minutes: float) -> float:
        """When training should stop. A short job keeps half of its time, whatever the margin."""
        return self.end - min(60 * margin_minutes, self.limit_seconds / 2)

    def first_address(self) -> str:
        """A node's name need not be in the DNS."""
        first = slurm("scontrol", "show", "hostnames", self.node_list).split()[0]
        return show("node", first).get("NodeAddr", first)

    def variables(
        self, site: SiteConfig, kind: NodeClass, has_devices: bool = True
    ) -> dict[str, str]:
        """What its tasks need to know."""
        variables = {"OMP_NUM_THREADS": str(self.cpus_per_task)}
        if math.isfinite(self.end):
            variables[DEADLINE_VARIABLE] = str(self.deadline(site.stop_margin_minutes))
        if self.nodes > 1:
            variables["MASTER_ADDR"] = self.first_address()
        if has_devices and kind.count and site.runtime.devices != "none":
            variables[DEVICE_VARIABLE] = kind.device or "accelerator"
        return variables

    def srun(self, numa_nodes: Sequence[int], may_stop_early: bool) -> list[str]:
        """The start of a command that runs once for each task."""
        tasks_per_node = self.tasks // self.nodes
        # With only some of a node's devices, a task's number says nothing of where its device is.
        is_bound = len(numa_nodes) == tasks_per_node
        return [
            "srun",
            f"--nodes={self.nodes}",
            f"--ntasks={self.tasks}",
            f"--ntasks-per-node={tasks_per_node}",
            f"--cpus-per-task={self.cpus_per_task}",
            "--distribution=block",
            "--export=ALL",
            "--mpi=none",
            # The first trainer to exit with 75 must not cut rank 0's record short.
            f"--kill-on-bad-exit={int(not may_stop_early)}",
            f"--wait={_STRAGGLER_SECONDS}",
            *(["--cpu-bind=none", "bash", "-c", _BIND, " ".join(map(str, numa_nodes))] * is_bound),
        ]

    def is_running(self) -> bool:
        """False once the job is being cancelled, preempted or requeued by someone else."""
        return show("job", self.id)["JobState"] == "RUNNING"

    def requeue(self) -> None:
        slurm("scontrol", "requeue", self.id)
