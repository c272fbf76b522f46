"""What a step asks Slurm for. It follows from the run's layout and the site's nodes."""

import math
import os
import shlex
from dataclasses import dataclass, replace

from snakelm.config import RunConfig
from snakelm.config.nodes import NodeClass
from snakelm.config.site import SITE_FILE, SiteConfig
from snakelm.core.errors import UserError
from snakelm.steps.registry import Step, find_step
from snakelm.steps.resources import Resources
from snakelm.workflow.slurm.commands import fewest_cpus, nodes_in
from snakelm.workflow.slurm.limits import Limits, limits_of

_CPUS_PER_TASK = 8
_LIMIT_MINUTES = 24 * 60
_USABLE_MEMORY = 0.9  # of a node's: sites hold some back


@dataclass(frozen=True)
class Request:
    class_name: str
    partition: str | None
    account: str | None
    qos: str | None
    nodes: int
    tasks_per_node: int
    gres: str | None  # the name of the device that each task gets
    cpus_per_task: int
    memory_mb: int  # on each node
    minutes: int
    exclusive: bool
    exclude: tuple[str, ...]

    def resources(self) -> dict[str, str | int | None]:
        """As Snakemake's Slurm executor takes them."""
        return {
            "slurm_partition": self.partition,
            "qos": self.qos,
            "nodes": self.nodes,
            "tasks": self.nodes * self.tasks_per_node,
            "gres": self._gres_per_node,
            "cpus_per_task": self.cpus_per_task,
            "mem_mb": self.memory_mb,
            "runtime": self.minutes,
            "slurm_account": self.account,
            "slurm_extra": shlex.join(self._other_options()),
        }

    def _other_options(self) -> list[str]:
        return [
            f"--ntasks-per-node={self.tasks_per_node}",
            "--requeue",
            "--open-mode=append",
            *(["--exclusive"] if self.exclusive else []),
            *([f"--exclude={','.join(self.exclude)}"] if self.exclude else []),
        ]

    def sbatch_options(self) -> list[str]:
        values = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "nodes": self.nodes,
            "gres": self._gres_per_node,
            "cpus-per-task": self.cpus_per_task,
            "mem": self.memory_mb,
            "time": self.minutes,
        }
        named = [f"--{key}={value}" for key, value in values.items() if value]
        return named + self._other_options()

    @property
    def tres(self) -> dict[str, float]:
        """What it counts against limits. A device of a type counts under its bare name too."""
        tasks = self.nodes * self.tasks_per_node
        devices = {self.gres, self.gres.partition(":")[0]} if self.gres else ()
        whole_nodes = self.nodes * fewest_cpus(self.partition) if self.exclusive else 0
        return {
            "node": self.nodes,
            "cpu": max(tasks * self.cpus_per_task, whole_nodes),
            "mem": self.nodes * self.memory_mb,
            **{f"gres/{name}": tasks for name in devices},
        }

    @property
    def limits(self) -> Limits:
        return limits_of(self.partition, self.account, self.qos)

    @property
    def _gres_per_node(self) -> str | None:
        return self.gres and f"{self.gres}:{self.tasks_per_node}"


RESOURCES = tuple(Request("", None, None, None, 0, 0, None, 0, 0, 0, False, ()).resources())


def class_name_for(step: Step, name: str, site: SiteConfig) -> str:
    return site.device_class(name) if step.has_devices else site.placement.cpu_steps


def request_for(
    step: str,
    name: str,
    run: RunConfig,
    site: SiteConfig,
    gres: str,
    shape: tuple[int, int] | None = None,
    needs: Resources | None = None,
) -> Request:
    """For a step of the run called `name`. `gres` is what the profile calls a device.

    `shape` gives the nodes and the tasks on each, which otherwise follow from the run's layout.
    `needs` take the place of the step's own.
    """
    described = find_step(step)
    needs, class_name = needs or described.resources, class_name_for(described, name, site)
    kind = site.nodes[class_name]
    partition = kind.partition or site.partition or os.environ.get("SBATCH_PARTITION")
    gres = kind.gres or gres
    has_devices = described.has_devices and kind.count > 0
    nodes, tasks = shape or _spread(needs, name, run, class_name, kind)

    offered = [each for each in nodes_in(partition) if not has_devices or each.devices(gres)]
    sharers = kind.count if has_devices else tasks
    cpus = min([_CPUS_PER_TASK, *(max(1, each.cpus // sharers) for each in offered)])
    memory_mb = min(
        [
            1024 * needs.memory_gb(run, has_devices),
            *(_USABLE_MEMORY * each.memory_mb / sharers for each in offered),
        ]
    )
    limit = min([_LIMIT_MINUTES, *(each.limit_minutes for each in offered)])
    if kind.memory_gb_per_task:
        memory_mb = 1024 * kind.memory_gb_per_task
    request = Request(
        class_name=class_name,
        partition=partition,
        account=kind.account or site.account or os.environ.get("SBATCH_ACCOUNT"),
        qos=kind.qos or site.qos or os.environ.get("SBATCH_QOS"),
        nodes=nodes,
        tasks_per_node=tasks,
        gres=gres if has_devices else None,
        cpus_per_task=needs.cpus_per_task or kind.cpus_per_task or cpus,
        memory_mb=math.ceil(tasks * memory_mb),
        minutes=math.ceil(min(kind.time_limit_minutes or limit, needs.minutes(run))),
        # A step that leaves devices free leaves them to others.
        exclusive=kind.exclusive and tasks >= kind.count,
        exclude=tuple(kind.exclude),
    )
    if not described.has_devices and request.limits.require(f"gres/{gres.partition(':')[0]}"):
        request = replace(request, gres=gres)
    if kind.time_limit_minutes:  # what the site file says is never changed, but may be refused
        return request
    allowed = max(1, request.limits.minutes(request.tres))  # to Slurm, 0 is no limit
    return replace(request, minutes=int(min(request.minutes, allowed)))


def _spread(
    needs: Resources, name: str, run: RunConfig, class_name: str, kind: NodeClass
) -> tuple[int, int]:
    """Nodes, and tasks on each: as few nodes as hold equal numbers of whole tensor groups."""
    key = next((each for each in needs.layouts if each != "parallel" or run.trains), None)
    if key is None:
        return 1, 1
    ranks, tensor = run.layout_of(key).ranks, run.layout_of(key).tensor
    room = kind.count or ranks  # without devices, one node takes them all
    if tensor > room:
        raise UserError(
            f"run {name}: {key}.tensor ({tensor}) must fit in one node, but nodes.{class_name} in "
            f"{SITE_FILE} has {room} devices. Lower it, or name another class in placement.runs."
        )
    tasks = max(n for n in range(tensor, room + 1, tensor) if ranks % n == 0)
    return min(ranks // tasks, needs.max_nodes or ranks), tasks
