"""Model FLOPs utilisation, and the peaks of FLOP/s and bandwidth that runs are measured against."""

from dataclasses import dataclass
from typing import NamedTuple

from snakelm.config import Precision
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.table import find_device

FLOP_RULE = (
    "model FLOPs: 3 x the forward pass's matmuls, with the full attention square and the "
    "padded vocabulary; activation checkpointing is not counted"
)


def flop_rule(has_experts: bool) -> str:
    return FLOP_RULE + (", nor are the experts that a token is not sent to" if has_experts else "")


@dataclass(frozen=True)
class Hardware:
    """What a throughput was measured on."""

    device_name: str
    precision: Precision
    ranks: int
    cpu_hosts: int | None = None  # None on accelerators, where each rank has a device to itself


@dataclass(frozen=True)
class Peak:
    flops_per_rank: float
    source: str
    measured: bool


def find_peak(hardware: Hardware, profile: GemmProfile | None = None) -> Peak | None:
    """The table's peak, else the ceiling measured on the same device, else nothing."""
    name, precision = hardware.device_name, hardware.precision
    device = find_device(name)
    if device and (flops := device.peak_flops(precision)):
        origin = device.origin(precision)
        source = f"from the device table ({device.name}, {origin.confidence} confidence): "
        return _rank_share(hardware, flops, source + origin.source, measured=False)
    if profile and profile.device_name == name and (flops := profile.ceiling_flops.get(precision)):
        return measured_peak(hardware, flops)
    return None


def measured_peak(hardware: Hardware, ceiling_flops: float) -> Peak:
    source = f"measured: the fastest {hardware.precision} GEMM timed on this device"
    return _rank_share(hardware, ceiling_flops, source, measured=True)


def _rank_share(hardware: Hardware, flops: float, source: str, measured: bool) -> Peak:
    share = hardware.cpu_hosts / hardware.ranks if hardware.cpu_hosts else 1.0
    sharing = "; a whole host's, shared by its ranks" if share < 1 else ""
    return Peak(flops * share, source + sharing, measured)


def utilisation(flops_per_sample: int, samples_per_second: float, ranks: int, peak: Peak) -> float:
    return flops_per_sample * samples_per_second / (ranks * peak.flops_per_rank)


def basis_problem(hardware: Hardware, mfu: float | None) -> str | None:
    """Why there is no MFU, or why this one cannot be right."""
    subject = f"{hardware.precision} peak of {hardware.device_name}"
    if mfu is None:
        return (
            f"The {subject} is neither in config/devices.yaml nor in this run's GEMM profile. "
            "Add it to the table."
        )
    if mfu > 1:
        return (
            f"An MFU of {mfu:.1%} is impossible, so its basis is in error. Check the {subject}, "
            "and set it in config/devices.yaml."
        )
    return None


PASSES_PER_MICRO_BATCH = 3  # a backward pass has twice the FLOPs of a forward pass
_NOISE = 1.1


def is_contradicted(forward_seconds: float, micro_batches: int, step_seconds: float) -> bool:
    """A step does all that the bare model would and more, so a faster step disproves the probe."""
    return PASSES_PER_MICRO_BATCH * micro_batches * forward_seconds > _NOISE * step_seconds


class Bandwidth(NamedTuple):
    bytes_per_second: float  # of all ranks together
    basis: str


def find_bandwidth(name: str, devices: int, profile: GemmProfile | None) -> Bandwidth | None:
    """`devices` counts accelerators or, on CPUs, hosts: the ranks of one share its memory."""
    known = find_device(name)
    if known and known.bandwidth_gb_per_second:
        each, source = known.bandwidth_gb_per_second * 1e9, f"the device table's {known.name}"
    elif profile and profile.device_name == name:
        each, source = profile.memory_bytes_per_second, "measured for the GEMM profile"
    else:
        return None
    return Bandwidth(devices * each, f"{devices} x {each / 1e9:,.1f} GB/s ({source})")
