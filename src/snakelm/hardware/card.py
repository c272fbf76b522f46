"""A device as PyTorch shows it, and what may be asked of it."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from snakelm.config import Precision
from snakelm.core.ranks import DEVICE_VARIABLE
from snakelm.hardware.table import DeviceSpec, find_device, read_devices


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} CPU"


@dataclass(frozen=True)
class Card:
    """HIP's own word is not taken: it claims bf16 and an H100's capability even on a Z100."""

    name: str
    architecture: str | None = None  # under HIP, such as gfx906
    is_ampere: bool = False  # NVIDIA's Ampere, or later
    is_cpu: bool = False

    @cached_property
    def entry(self) -> DeviceSpec | None:
        return find_device(self.name)

    @property
    def precision(self) -> Precision:
        """What `auto` means. Without an entry, bf16 needs all that is known to speak for it."""
        if self.entry or self.is_cpu:
            return self.entry.precision if self.entry else "fp32"
        has_bf16 = [each.precision == "bf16" for each in self._similar]
        if not self.architecture:
            has_bf16.append(self.is_ampere)
        return "bf16" if has_bf16 and all(has_bf16) else "fp16"

    @property
    def has_tf32(self) -> bool:
        return "tf32" in self.entry.tflops if self.entry else self.is_ampere

    @property
    def has_triton(self) -> bool:
        return all(each.triton for each in self._similar)

    @property
    def has_flash_attention(self) -> bool:
        return all(each.planning.fused_attention for each in self._similar)

    @cached_property
    def _similar(self) -> list[DeviceSpec]:
        """The entries of its architecture, and its own or else the one that the site file names."""
        found = [
            d for d in read_devices() if d.architecture and d.architecture == self.architecture
        ]
        if self.entry:
            return [*found, self.entry]
        named = find_device(os.environ.get(DEVICE_VARIABLE, ""))
        # The shipped site file's Z100 says nothing about an NVIDIA card.
        return [*found, named] if named and (self.architecture or not named.architecture) else found
