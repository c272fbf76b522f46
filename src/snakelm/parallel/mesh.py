"""The ranks of a job, arranged along the named axes of its layout."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from snakelm.config import ParallelConfig
from snakelm.config.parallel import Axis, Divided
from snakelm.core.errors import UserError
from snakelm.core.ranks import current_rank, host_name
from snakelm.hardware.device import claim_device
from snakelm.launch.rendezvous import open_store
from snakelm.parallel.clock import StepClock

# Ranks may start minutes apart. Later, the trainer's watchdog should speak before the back end.
_TIMEOUT_MARGIN = timedelta(minutes=5)


class Mesh:
    """Tensor-parallel ranks are neighbours, and a pipeline stage is a block of ranks."""

    def __init__(self, layout: ParallelConfig, device: torch.device, store: dist.Store) -> None:
        self.layout, self.device, self.store = layout, device, store
        self.rank, self.clock = dist.get_rank(), StepClock(device)
        self.coordinates = layout.coordinates(self.rank)
        self.pipeline_rank = self.coordinates["pipeline"]
        self.tensor_rank = self.coordinates["tensor"]

        self._groups: dict[tuple[Axis, ...], dist.ProcessGroup] = {}
        self.pipeline, self.tensor = self._along(["pipeline"]), self._along(["tensor"])

        self.pipeline_ends: dist.ProcessGroup | None = None  # the two holders of tied weights
        if layout.pipeline > 1:
            pairs = [[ranks[0], ranks[-1]] for ranks in self._ranks_along(["pipeline"])]
            self.pipeline_ends = dist.new_subgroups_by_enumeration(pairs, _timeout_of(layout))[0]

        hosts = [int(host) for host in self.gather(zlib.crc32(host_name().encode()))]
        check_tensor_groups(hosts, layout.tensor)
        self.hosts = len(set(hosts))

    def for_fsdp(self, of_experts: bool = False) -> DeviceMesh:
        """The ranks that sum gradients with this one, as replicas or, under ZeRO, as shards."""
        axes = self.layout.axes_dividing("tokens", of_experts)
        if self.layout.divides("optimizer_state") or self.group_along(axes).size() == 1:
            return self._along(axes)
        groups = [self.group_along(axes), self.group_along([])]
        ranks = torch.tensor(dist.get_process_group_ranks(groups[0]))[:, None]
        names = ("replicate", "shard")
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)

    def group_along(self, axes: Sequence[Axis]) -> dist.ProcessGroup:
        """Of the ranks that differ from this one only on these axes. Every rank must ask for it."""
        wide = tuple(axis for axis, size in self.layout.axes.items() if axis in axes and size > 1)
        if wide not in self._groups:
            ranks, timeout = self._ranks_along(wide), _timeout_of(self.layout)
            self._groups[wide] = dist.new_subgroups_by_enumeration(ranks, timeout)[0]
        return self._groups[wide]

    def _along(self, axes: Sequence[Axis]) -> DeviceMesh:
        return DeviceMesh.from_group(self.group_along(axes), self.device.type)

    def _ranks_along(self, axes: Sequence[Axis]) -> list[list[int]]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.layout.ranks):
            others = (at for axis, at in self.layout.coordinates(rank).items() if axis not in axes)
            groups.setdefault(tuple(others), []).append(rank)
        return list(groups.values())

    def shard(self, what: Divided) -> tuple[int, int]:
        """Which part of it this rank has, and of how many."""
        return self.layout.shard_of(self.rank, what), self.layout.shards(what)

    def sum(self, values: Sequence[float | torch.Tensor]) -> list[float]:
        """Each value added up over all ranks. It waits for the device, and for every rank."""
        return self.sum_on_device(values).tolist()

    def sum_on_device(self, values: Sequence[float | torch.Tensor]) -> torch.Tensor:
        """The same in fp64, without the host waiting for an accelerator."""
        filled = partial(torch.full, (), dtype=torch.float64, device=self.device)  # not copied
        parts = [
            v.to(self.device).double() if isinstance(v, torch.Tensor) else filled(v) for v in values
        ]
        return self.sum_(torch.stack(parts))

    def sum_(self, values: torch.Tensor) -> torch.Tensor:
        if self.layout.ranks > 1:
            with self.clock.span("communication"):
                dist.all_reduce(values)
        return values

    def table(self, row: Sequence[float]) -> list[list[float]]:
        """Every rank's row. It waits for them all."""
        if self.layout.ranks == 1:
            return [list(row)]
        with self.clock.span("communication"):
            rows = torch.zeros(self.layout.ranks, len(row), dtype=torch.float64)
            rows[self.rank] = torch.tensor(row, dtype=torch.float64)
            rows = rows.to(self.device)
            dist.all_reduce(rows)
            return rows.tolist()

    def gather(self, value: float) -> list[float]:
        return self.sum([value if rank == self.rank else 0 for rank in range(self.layout.ranks)])

    def broadcast(self, content: bytes) -> bytes:
        """The first rank's."""
        if self.layout.ranks == 1:
            return content
        dist.broadcast(size := torch.full((), len(content), device=self.device), 0)
        if not (count := int(size)):
            return b""
        sent = torch.frombuffer(bytearray(content.ljust(count)[:count]), dtype=torch.uint8)
        dist.broadcast(sent := sent.to(self.device), 0)
        return sent.cpu().numpy().tobytes()

    def barrier(self) -> None:
        self.sum([0])


def check_tensor_groups(hosts: Sequence[int], tensor: int) -> None:
    """Refuse a group that spans hosts: it would cross the network four times in every layer."""
    for first in range(0, len(hosts), tensor):
        if len(set(hosts[first : first + tensor])) > 1:
            raise UserError(
                f"ranks {first} to {first + tensor - 1} are one tensor-parallel group, but run on "
                f"different nodes. Give each node consecutive ranks, a multiple of "
                f"parallel.tensor ({tensor})."
            )


def _timeout_of(layout: ParallelConfig) -> timedelta:
    return timedelta(seconds=layout.timeout_seconds) + _TIMEOUT_MARGIN


def _set_timeout(timeout: timedelta) -> None:
    """PyTorch 2.14 made this public, and warns of the old name."""
    public = getattr(dist, "set_timeout", None)
    if setter := public or getattr(dist.distributed_c10d, "_set_pg_timeout", None):
        setter(timeout)


@contextmanager
def open_mesh(
    layout: ParallelConfig, device: str = "auto", shared_folder: Path = Path()
) -> Iterator[Mesh]:
    """Join the other ranks. `shared_folder` is where they meet if the launcher names no address."""
    rank = current_rank()
    claimed = claim_device(rank, device)
    timeout = _timeout_of(layout)
    store = open_store(rank, shared_folder, timeout)
    dist.init_process_group(
        "nccl" if claimed.type == "cuda" else "gloo",
        store=store,
        rank=rank.index,
        world_size=rank.count,
        timeout=timeout,
    )
    try:
        mesh = Mesh(layout, claimed, store)
        # In the group of all ranks, they also wait for one that is reading or writing.
        _set_timeout(timeout + timedelta(0, layout.io_timeout_seconds))
        yield mesh
        mesh.barrier()
    except BaseException:
        if rank.count == 1:  # with other ranks gone or stuck, closing could block for ever
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
