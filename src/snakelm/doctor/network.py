"""All-reduces, within each node and between nodes: their sums, bandwidth and latency."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import median

import torch
import torch.distributed as dist

from snakelm.core.errors import UserError
from snakelm.doctor.deadline import deadline, this_rank
from snakelm.doctor.devices import EXCLUDE_NODE
from snakelm.doctor.lockstep import measure_lockstep
from snakelm.doctor.peers import Peers
from snakelm.hardware.device import synchronize
from snakelm.hardware.diagnosis import AllReduce, Finding, failure, first_line, ok

_MESSAGE_BYTES = {"cpu": 4 << 20, "cuda": 128 << 20}
_CALLS = {"cpu": 2, "cuda": 10}  # in a window. All ranks must make as many, so no clock decides
_WINDOWS = 9  # the median counts: training meets the usual time, not the best
_REMEDIES = {
    "cpu": "Name an interface that joins the nodes in GLOO_SOCKET_IFNAME.",
    "cuda": (
        "NCCL_DEBUG=INFO shows the cause. Name an interface that joins the nodes in "
        "NCCL_SOCKET_IFNAME and their cards in NCCL_IB_HCA; DCUs may need "
        "HSA_FORCE_FINE_GRAIN_PCIE=1, and Docker --ipc=host."
    ),
}

Outcome = tuple[AllReduce | None, list[Finding]]


@contextmanager
def process_group(peers: Peers, device: torch.device) -> Iterator[None]:
    """After an error it stays open: closing would wait for ranks that may be gone."""
    with _guarded(peers, device, "connecting to the other ranks"):
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            store=peers.store,
            rank=peers.rank,
            world_size=peers.size,
            timeout=_timeout(peers),
        )
    yield
    peers.barrier()
    with _guarded(peers, device, "closing its connections"):
        dist.destroy_process_group()


def reduce_within_nodes(peers: Peers, device: torch.device) -> Outcome:
    """On all nodes at once, as tensor parallelism does."""
    nodes = list(peers.by_host(range(peers.size)).values())
    if len(nodes) == peers.size:
        return None, []
    with _guarded(peers, device, "connecting to its node's ranks"):
        group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=_timeout(peers))
    return _reduce(peers, device, group, "within a node")


def reduce_between_nodes(peers: Peers, device: torch.device) -> Outcome:
    """Over all ranks, so the link between two nodes sets the pace."""
    hosts = len(set(peers.hosts))
    if hosts == 1:
        return None, []
    return _reduce(peers, device, None, f"between {hosts} nodes")


def _reduce(
    peers: Peers, device: torch.device, group: dist.ProcessGroup | None, where: str
) -> Outcome:
    with _guarded(peers, device, f"in an all-reduce {where}"):
        is_right = _sums_rightly(device, group)
        own = measure_link(device, group)
    remedy = f"Do not train here: the cards or their links corrupt data. {EXCLUDE_NODE}"
    wrong = failure("all-reduce", f"{where}: the sum is wrong", remedy)
    if failures := peers.pool([] if is_right else [wrong]):
        return None, failures
    measured = [result for result in peers.gather(AllReduce, own) if result.ranks > 1]
    slowest = min(measured, key=lambda result: result.bus_bytes_per_second)
    message = (
        f"{where}, {slowest.ranks} ranks: {slowest.bus_bytes_per_second / 1e9:.3g} GB/s on the "
        f"bus, {slowest.latency_seconds * 1e6:,.0f} us of latency"
    )
    return slowest, [ok("all-reduce", message)]


def _sums_rightly(device: torch.device, group: dist.ProcessGroup | None) -> bool:
    """Small whole numbers, which fp32 adds exactly. They differ by position and by rank."""
    ranks = dist.get_world_size(group)
    ramp = (torch.arange(_MESSAGE_BYTES[device.type] // 4, device=device) % 251).float()
    values = ramp + dist.get_rank(group)
    dist.all_reduce(values, group=group)
    return torch.equal(values, ranks * ramp + sum(range(ranks)))


def measure_link(device: torch.device, group: dist.ProcessGroup | None) -> AllReduce:
    ranks = dist.get_world_size(group)
    message = torch.zeros(_MESSAGE_BYTES[device.type] // 4, device=device)
    seconds, latency = (
        median(_seconds_per_call(values, group) for _ in range(_WINDOWS))
        for values in (message, message[:1])
    )
    return AllReduce(
        ranks=ranks,
        message_bytes=message.nbytes,
        bus_bytes_per_second=message.nbytes * 2 * (ranks - 1) / ranks / seconds,
        latency_seconds=latency,
        lockstep=measure_lockstep(group) if device.type == "cpu" and ranks > 1 else None,
    )


def _seconds_per_call(values: torch.Tensor, group: dist.ProcessGroup | None) -> float:
    calls = _CALLS[values.device.type]
    synchronize(values.device)
    started = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values, group=group)
    synchronize(values.device)
    return (time.perf_counter() - started) / calls


def _timeout(peers: Peers) -> timedelta:
    """Later than our own deadline: NCCL ends a process that times out, and names no remedy."""
    return timedelta(seconds=2 * peers.timeout_seconds)


@contextmanager
def _guarded(peers: Peers, device: torch.device, doing: str) -> Iterator[None]:
    remedy = f"{_REMEDIES[device.type]} Variables go under runtime.variables in config/site.yaml."
    try:
        with deadline(peers.timeout_seconds, doing, remedy):
            yield
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{this_rank()} failed {doing}: {first_line(error)}. {remedy}") from None
