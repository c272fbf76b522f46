"""The device table, config/devices.yaml."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from snakelm.config import Precision
from snakelm.config.paths import shipped_project
from snakelm.config.section import Section, read_yaml, suggest, validate
from snakelm.core.errors import UserError

_TABLE = Path("config/devices.yaml")
_MAKERS_WORDS = {"nvidia", "tesla", "amd", "instinct", "hygon", "dcu"}
_WHOLE_ENTRY = ("precision", "tflops", "source")
_ABSURD_TFLOPS = 1e9
_WITH_FACTS = re.compile(r"(.*) \((gfx\w+), (\d+) GB\)")
_MEMORY_TOLERANCE = 0.1  # a driver keeps some back
_RETIRED_PLANNING = {"decoding"}  # in the copy of the table that earlier working folders have

Confidence = Literal["high", "medium", "low"]


class Origin(Section):
    """Where a peak comes from."""

    source: Annotated[str, Field(min_length=1)]
    """Where the figure comes from."""
    confidence: Confidence = "medium"
    """`high` is the vendor's figure, `medium` one credible report, and `low` an inference."""


class Rate(Origin):
    gb_per_second: PositiveFloat
    """In one direction."""
    latency_us: PositiveFloat | None = None
    """Of a link: the time of an all-reduce of one number."""


class Planning(Section):
    """What a plan takes for granted where nothing was measured. MFU never rests on it."""

    devices_per_node: PositiveInt = 8
    """Unless the site file or `--devices-per-node` says."""
    usable_share: Annotated[float, Field(gt=0, le=1)] = 0.985
    """Of `memory_gb`, read as GiB."""
    fused_attention: bool = True
    """Whether the device has flash attention."""
    masked_attention: bool = True
    """Whether it has a fused kernel that takes a mask, too."""
    grouped_matmul: bool = False
    """Whether PyTorch has a grouped matmul for it in bf16, so that experts need no loop."""
    memory: Rate | None = None
    """The memory's bandwidth, for a device without `bandwidth_gb_per_second`."""
    link: Rate | None = None
    """From one device to the others in its node."""
    network: Rate | None = None
    """From one node to the others."""


class DeviceSpec(Section):
    name: str
    """The entry's key, which is not repeated inside it."""
    names: list[str] = []
    """Further names, as `torch.cuda.get_device_name()` gives them."""
    generic_names: list[str] = []
    """Names that other cards give too. They count only if architecture and memory agree."""
    architecture: str | None = None
    """HIP's `gcnArchName`, such as `gfx906`."""
    precision: Precision
    """What `train.precision: auto` means on this device."""
    tflops: dict[Precision, PositiveFloat]
    """The dense peak of each precision that the hardware has, as in `{fp32: 40, bf16: 300}`."""
    memory_gb: PositiveFloat | None = None
    """Of one device."""
    bandwidth_gb_per_second: PositiveFloat | None = None
    """Of its memory."""
    triton: bool = True
    """If not, nothing is compiled by default, whatever a trial would say."""
    source: str
    """Where the peaks come from. It is shown with each MFU."""
    confidence: Confidence = "medium"
    """`high` is the vendor's figure, `medium` one credible report, and `low` an inference."""
    origins: dict[Precision, Origin] = {}
    """The source of a precision's peak, where it has one of its own."""
    planning: Planning = Planning()
    """What a plan assumes until the doctor has measured. A measured MFU never rests on it."""

    def peak_flops(self, precision: Precision) -> float | None:
        """FLOP/s of one device, or None if it lacks that arithmetic."""
        return self.tflops[precision] * 1e12 if precision in self.tflops else None

    def origin(self, precision: Precision) -> Origin:
        source = self.source or f"set in {_TABLE}"
        return self.origins.get(precision) or Origin(source=source, confidence=self.confidence)

    @field_validator("tflops")
    @classmethod
    def _check_unit(cls, tflops: dict[Precision, float]) -> dict[Precision, float]:
        for precision, figure in tflops.items():
            if figure >= _ABSURD_TFLOPS:
                raise ValueError(f"{precision} is in TFLOP/s: write {figure / 1e12:g}")
        return tflops

    @model_validator(mode="after")
    def _check_names(self) -> "DeviceSpec":
        for name in (self.name, *self.names, *self.generic_names):
            if not _plain(name):
                raise ValueError(f"{name!r} names no model. Write it as the driver reports it")
        return self


def read_devices() -> list[DeviceSpec]:
    """The shipped entries, with those of the working folder laid over them."""
    paths = dict.fromkeys([(shipped_project() / _TABLE).resolve(), _TABLE.resolve()])
    return list(_read_tables(*((path, _content(path)) for path in paths if path.exists())))


def _content(path: Path) -> bytes:
    with suppress(OSError):  # `read_yaml` explains it
        return path.read_bytes()
    return b"unreadable"


@lru_cache(maxsize=4)
def _read_tables(*files: tuple[Path, bytes]) -> list[DeviceSpec]:
    """Parsing takes a twentieth of a second, so it is done once for each content."""
    devices: dict[str, DeviceSpec] = {}
    for path, _ in files:
        for key, entry in read_yaml(path).items():
            device = _read_entry(str(key), entry, devices)
            devices[device.name] = device
    return list(devices.values())


def _read_entry(key: str, entry: Any, earlier: dict[str, DeviceSpec]) -> DeviceSpec:
    """A whole entry replaces the figures under its key. Part of one changes the device it names."""
    place = f"{_TABLE}: {key}"
    if not isinstance(entry, dict):
        raise UserError(f"{place} should hold keys and values, not {entry!r}")
    missing = [name for name in _WHOLE_ENTRY if name not in entry]
    base = earlier.get(key) or (_named(key, earlier.values()) if missing else None)
    if missing and base is None and entry.keys() <= DeviceSpec.model_fields.keys():
        raise UserError(
            f"{place} is a new device, so it needs {' and '.join(missing)} too. "
            f"Or name a known one. {suggest(key, earlier)}"
        )
    values = entry | {"name": key}
    if base:  # a copy of an earlier release's table lacks these
        values = base.model_dump(include={"architecture", "generic_names"}) | values
    if missing and base:
        values = base.model_dump() | entry | {"name": base.name}
        if isinstance(entry.get("tflops"), dict):
            values["tflops"] = base.tflops | entry["tflops"]
    if base and isinstance(planning := entry.get("planning", {}), dict):
        values["planning"] = base.planning.model_dump() | planning
    if isinstance(planning := values.get("planning"), dict):
        values["planning"] = {k: v for k, v in planning.items() if k not in _RETIRED_PLANNING}
    device = validate(DeviceSpec, values, _TABLE, entry=key)
    if base is None:
        return device
    names = list(dict.fromkeys([*base.names, *device.names]))
    return _credit_changes(device.model_copy(update={"names": names}), base, entry)


def _credit_changes(device: DeviceSpec, base: DeviceSpec, entry: dict[str, Any]) -> DeviceSpec:
    """A changed peak must not pass under the source and the confidence of the one it replaced."""
    own = Origin(source=f"set in {_TABLE}")
    if device.source != base.source:
        own = Origin(source=device.source or own.source)
    if "confidence" in entry and (device.source != base.source or "source" not in entry):
        own = own.model_copy(update={"confidence": device.confidence})
    is_whole = all(name in entry for name in _WHOLE_ENTRY)
    origins = {}
    for precision, figure in device.tflops.items():
        is_same = base.tflops.get(precision) == figure
        if device.origins.get(precision) not in (None, base.origins.get(precision)):
            origins[precision] = device.origins[precision]
        elif not is_same:
            origins[precision] = own
        else:
            origins[precision] = (device if is_whole else base).origin(precision)
    return device.model_copy(update={"origins": origins})


def full_name(name: str, architecture: str, memory_bytes: int) -> str:
    """What a card is recorded as, so that `find_device` knows it also on a host without it."""
    if any(_is_among(name, device.generic_names) for device in read_devices()):
        return f"{name} ({architecture}, {round(memory_bytes / 2**30)} GB)"
    return name


def find_device(name: str) -> DeviceSpec | None:
    """The entry for a table key, a name as torch reports it, or a `full_name`.

    The whole name must match. A longer one is often another chip (Z100L, H100 NVL) or a slice of
    one (MIG), and a wrong peak is worse than none.
    """
    devices = read_devices()
    if (found := _named(name, devices)) or not (facts := _WITH_FACTS.fullmatch(name)):
        return found
    name, architecture, memory_gb = facts.groups()
    fitting = (
        device
        for device in reversed(devices)
        if _is_among(name, device.generic_names)
        and device.architecture == architecture
        and math.isclose(device.memory_gb or 0, int(memory_gb), rel_tol=_MEMORY_TOLERANCE)
    )
    return _named(name, devices) or next(fitting, None)


def _named(name: str, devices: Iterable[DeviceSpec]) -> DeviceSpec | None:
    for device in reversed(list(devices)):  # the user's own entries come last, and win
        if _is_among(name, [device.name, *device.names]):
            return device
    return None


def _is_among(name: str, names: Iterable[str]) -> bool:
    return _plain(name) in map(_plain, names)


def _plain(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _MAKERS_WORDS]
