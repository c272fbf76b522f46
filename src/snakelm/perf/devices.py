"""The device table, config/devices.yaml."""

import re
from typing import Literal

from pydantic import PositiveFloat

from snakelm.config import Precision
from snakelm.config.load import read_table
from snakelm.config.section import Section, validate

_MAKERS_WORDS = {"nvidia", "tesla", "amd", "instinct", "hygon", "dcu"}


class DeviceSpec(Section):
    name: str  # the table's key
    names: list[str] = []
    precision: Precision  # what `auto` means here
    tflops: dict[Precision, PositiveFloat]
    memory_gb: PositiveFloat | None = None
    bandwidth_gb_per_second: PositiveFloat | None = None
    source: str
    confidence: Literal["high", "medium", "low"] = "medium"

    def peak_flops(self, precision: Precision) -> float | None:
        """FLOP/s of one device, or None if it lacks that arithmetic."""
        return self.tflops[precision] * 1e12 if precision in self.tflops else None


def read_devices() -> list[DeviceSpec]:
    return [
        validate(DeviceSpec, entry | {"name": key}, f"config/devices.yaml: {key}")
        for key, entry in read_table("devices.yaml").items()
    ]


def find_device(name: str) -> DeviceSpec | None:
    """The entry for a table key, or for a name as torch reports it.

    The whole name must match. A longer one is often another chip (Z100L, H100 NVL) or a slice of
    one (MIG), and a wrong peak is worse than none.
    """
    for device in reversed(read_devices()):  # the user's own entries come last, and win
        if _plain(name) in map(_plain, [device.name, *device.names]):
            return device
    return None


def _plain(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _MAKERS_WORDS]
