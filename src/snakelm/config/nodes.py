"""The kinds of node that a cluster has, and which steps go to which."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from snakelm.config.section import Section

SlurmName = Annotated[str, Field(pattern=r"^[\w.@,+-]+$")]
GresName = Annotated[str, Field(pattern=r"^\w[\w.-]*(:[\w.+-]+)?$")]  # perhaps with a type


class NodeClass(Section):
    partition: SlurmName | None = None
    """Unset: the site's."""
    account: SlurmName | None = None
    """Unset: the site's."""
    qos: SlurmName | None = None
    """Unset: the site's."""
    device: str | None = None
    """The entry of `config/devices.yaml` that runs are planned for, and that the doctor expects."""
    count: NonNegativeInt = 0
    """Devices in a node."""
    gres: GresName | None = None
    """Slurm's name for them, such as `dcu:z100`. Unset: the profile's `dcu` or `gpu`."""
    cpus_per_task: PositiveInt | None = None
    """Unset: a task's share of the node's CPUs, up to 8."""
    memory_gb_per_task: PositiveFloat | None = None
    """Unset: 6 GB and what the step holds of the model, up to a task's share of the node."""
    time_limit_minutes: PositiveInt | None = None
    """Of one attempt. Unset: all that the partition, the QOS and your association allow, up to a
    day."""
    exclusive: bool = False
    """Take whole nodes for the steps that use all of a node's devices."""
    exclude: list[Annotated[str, Field(pattern=r"^[\w.,\[\]-]+$")]] = []
    """Nodes to avoid, such as `node17` or `node[30-32]`."""
    numa_nodes: list[NonNegativeInt] = []
    """The NUMA node nearest to each device, to which `numactl` then binds its rank."""

    @model_validator(mode="after")
    def _check_numa_nodes(self) -> "NodeClass":
        if self.numa_nodes and len(self.numa_nodes) != self.count:
            raise ValueError(f"numa_nodes needs an entry for each of the {self.count} devices")
        return self


class Placement(Section):
    cpu_steps: str = "cpu"
    """The class of nodes for decompress, cleaning, vocabulary, preprocess and convert."""
    device_steps: str = "default"
    """The class of nodes for pretrain, sweeps, gemm_profile, inference and evaluate."""
    runs: dict[str, str] = {}
    """Another class for the device steps of some runs, as in `{glm_130b: large}`."""
