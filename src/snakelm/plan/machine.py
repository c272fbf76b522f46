"""The devices that a plan is for, and whatever has been measured on them."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import psutil

from snakelm.config import Precision, RunConfig, RunFolder
from snakelm.config.section import suggest
from snakelm.config.site import SITE_FILE, SiteConfig, load_site
from snakelm.core.errors import UserError
from snakelm.data.store import DataStore
from snakelm.hardware.accelerators import accelerator_name, count_accelerators
from snakelm.hardware.best_ceilings import CEILINGS_FOLDER, find_best
from snakelm.hardware.card import Card, processor_name
from snakelm.hardware.cores import usable_cores
from snakelm.hardware.diagnosis import Diagnosis
from snakelm.hardware.gemm_profile import GemmProfile
from snakelm.hardware.precision import inference_precision, training_precision
from snakelm.hardware.table import DeviceSpec, find_device, read_devices
from snakelm.models import may_overflow_fp16
from snakelm.plan.schema import PlannedDevice
from snakelm.plan.step_times import STEP_TIMES_FOLDER, StepTimes, read_step_times

CPU = "cpu"
ITEM_BYTES: dict[Precision, int] = {"fp32": 4, "tf32": 4, "bf16": 2, "fp16": 2}

M = TypeVar("M", GemmProfile, Diagnosis)


@dataclass(frozen=True)
class Machine:
    device: PlannedDevice
    spec: DeviceSpec | None  # None for a CPU, and for a device known only by its measurements
    profile: GemmProfile | None = None
    diagnosis: Diagnosis | None = None
    notes: tuple[str, ...] = ()  # on measurements that were left out, and on the nodes
    is_node_size_assumed: bool = False
    step_times: tuple[StepTimes, ...] = ()  # of real runs on such devices, the newest first
    ceilings: dict[Precision, float] = field(default_factory=dict)  # that they measured on a CPU

    @property
    def is_cpu(self) -> bool:
        return self.device.type == CPU

    @property
    def cores(self) -> int:
        return usable_cores()

    def with_earlier_runs(self, store: DataStore, before: float = math.inf) -> "Machine":
        """With what they measured on such devices, if they began before that Unix time."""
        ranks = self.diagnosis.ranks if self.diagnosis else []
        processor = ranks[0].device.name if ranks else processor_name()

        @cache
        def is_alike(name: str) -> bool:
            if self.is_cpu:
                return name == processor
            return find_device(name) == self.spec if self.spec else name == self.device.name

        kept = read_step_times(store.root / STEP_TIMES_FOLDER)
        alike = [each for each in kept if each.started < before and is_alike(each.device_name)]
        cores, notes = alike[0].cores if alike else None, self.notes
        same = tuple(each for each in alike if each.cores == cores)
        if cores and (len(same) < len(alike) or cores != self.cores):
            notes += (f"Only runs on {cores} core(s) calibrate, since the newest had so many.",)
        ceilings: dict[Precision, float] = {}
        for precision in ITEM_BYTES if self.is_cpu else ():
            if best := find_best(store.root / CEILINGS_FOLDER, processor, self.cores, precision):
                ceilings[precision] = best.per_second
        return replace(self, step_times=same, ceilings=ceilings, notes=notes)

    def ceiling(self, precision: Precision) -> float | None:
        """The FLOP/s of the fastest matmul that was timed."""
        own = self.profile.ceiling_flops if self.profile else {}
        return own.get(precision) or self.ceilings.get(precision)

    def has_peak(self, precision: Precision) -> bool:
        """In the table, or as a measured ceiling."""
        return bool((self.spec and self.spec.peak_flops(precision)) or self.ceiling(precision))

    def holding(self, run: RunConfig) -> "Machine":
        """Where nobody gave a node's size, it is taken to hold the run's tensor-parallel groups."""
        if not self.is_node_size_assumed:
            return self
        size = max(self.device.per_node or 1, run.parallel.tensor, run.inference.tensor)
        note = f"A node has {size} devices. --devices-per-node or config/site.yaml changes that."
        device = self.device.model_copy(update={"per_node": size})
        return replace(self, device=device, notes=(note, *self.notes), is_node_size_assumed=False)

    def ranks_per_node(self, ranks: int, tensor: int) -> int:
        """As a job asks for them: equal numbers of whole tensor groups, on the fewest nodes."""
        room = max(self.device.per_node or ranks, tensor)
        return max(n for n in range(tensor, min(room, ranks) + 1, tensor) if ranks % n == 0)

    def nodes(self, ranks: int, tensor: int) -> int:
        return math.ceil(ranks / self.ranks_per_node(ranks, tensor))

    def training_precision(self, run: RunConfig) -> Precision:
        return training_precision(run.train.precision, self._card, may_overflow_fp16(run))

    def inference_precision(self, run: RunConfig) -> Precision:
        return inference_precision(run.inference.dtype, self._card)

    def has_fused_attention(self, precision: Precision, has_mask: bool) -> bool:
        # The doctor may have tried another run's attention, without a mask.
        if has_mask and self.spec and not self.spec.planning.masked_attention:
            return False
        ranks = self.diagnosis.ranks if self.diagnosis else []
        if tried := [rank.attention[precision] for rank in ranks if precision in rank.attention]:
            return all("fused" in kinds for kinds in tried)
        return self.spec.planning.fused_attention if self.spec else True

    def has_grouped_matmul(self, precision: Precision) -> bool:
        ranks = self.diagnosis.ranks if self.diagnosis else []
        if tried := [r.grouped_matmul[precision] for r in ranks if precision in r.grouped_matmul]:
            return all(tried)
        return bool(self.spec and self.spec.planning.grouped_matmul and precision == "bf16")

    @cached_property
    def _card(self) -> Card:
        """TF32 is what tells of Ampere, in the table or among the measurements."""
        ranks = self.diagnosis.ranks if self.diagnosis else []
        ceilings = self.profile.ceiling_flops if self.profile else {}
        measured = {*ceilings, *(precision for rank in ranks for precision in rank.gemm_flops)}
        has_tf32 = "tf32" in (self.spec.tflops if self.spec else measured)
        return Card(self.device.name, is_ampere=has_tf32, is_cpu=self.is_cpu)


def find_machine(
    name: str,
    folder: RunFolder | None = None,
    *,
    per_node: int | None = None,
    profile: Path | None = None,
    doctor: Path | None = None,
) -> Machine:
    """`name` is in the device table, or `cpu`, or that of a device that the doctor has measured.

    Without files named, those in `folder` are taken if they were measured on that device.
    """
    spec, notes = find_device(name), list[str]()
    is_cpu = name.lower() == CPU

    def is_this_device(measured: str, on_cpu: bool) -> bool:
        return on_cpu if is_cpu else find_device(measured) == spec if spec else measured == name

    def read(kind: type[M], named: Path | None, usual: Path | None) -> M | None:
        """A file that was asked for must serve. One that was only found need not."""
        if not (path := named or (usual if usual and usual.is_file() else None)):
            return None
        try:
            measured, on_cpu = _measured_on(record := kind.read(path))
            if not is_this_device(measured, on_cpu):
                raise UserError(f"{path} was measured on {measured}, not on {name}.")
        except UserError as error:
            if named:
                raise UserError(f"{error} Name another file, or none.") from None
            notes.append(f"Left out: {error}")
            return None
        return record

    timings = read(GemmProfile, profile, folder.gemm_profile if folder else None)
    diagnosis = read(Diagnosis, doctor, folder.doctor if folder else None)
    if not (spec or is_cpu or diagnosis):
        names = [each for device in read_devices() for each in (device.name, *device.names)]
        raise UserError(
            f"{name} is not in config/devices.yaml. {suggest(name, [*names, CPU])} For another "
            "device, add an entry, or name what `snakelm doctor --out` measured on it: --doctor."
        )

    memory = None
    if spec and spec.memory_gb:
        memory = int(spec.planning.usable_share * spec.memory_gb * 2**30)
    if diagnosis:
        memory = min(rank.device.memory_bytes for rank in diagnosis.ranks)
    elif is_cpu:
        memory = psutil.virtual_memory().total
    per_node = per_node or _count_at_site(spec)
    is_assumed = not (per_node or is_cpu)
    device = PlannedDevice(
        name=CPU if is_cpu else spec.name if spec else name,
        type=CPU if is_cpu else "cuda",
        per_node=_usual_count(spec, diagnosis) if is_assumed else per_node,
        memory_bytes=memory,
    )
    return Machine(device, spec, timings, diagnosis, tuple(notes), is_assumed)


def _measured_on(record: GemmProfile | Diagnosis) -> tuple[str, bool]:
    """The device's name, and whether it is a CPU."""
    if isinstance(record, GemmProfile):
        return record.device_name, "instruction set" in record.libraries
    if not record.ranks:
        return "no device", False
    return record.ranks[0].device.name, record.ranks[0].device.type == CPU


def _count_at_site(spec: DeviceSpec | None) -> int | None:
    """Of these devices in a node."""
    for kind in load_site().nodes.values():
        if spec and kind.count and kind.device and find_device(kind.device) == spec:
            return kind.count
    return None


def _usual_count(spec: DeviceSpec | None, diagnosis: Diagnosis | None) -> int:
    if spec:
        return spec.planning.devices_per_node
    assert diagnosis is not None
    return len(diagnosis.ranks) // len({rank.host for rank in diagnosis.ranks})


def cluster_machine(folder: RunFolder, site: SiteConfig) -> Machine:
    """The nodes that the site file gives to a run's device steps."""
    class_name = site.device_class(folder.name)
    kind, key = site.nodes[class_name], f"nodes.{class_name}.device in {SITE_FILE}"
    if not (kind.device and kind.count):
        raise UserError(f"{key} names no device.")
    try:
        return find_machine(kind.device, folder, per_node=kind.count)
    except UserError:
        if find_device(kind.device):
            raise
        raise UserError(f"{key} is {kind.device}, which config/devices.yaml lacks.") from None


def local_accelerator(folder: RunFolder | None = None) -> Machine:
    if (name := accelerator_name()) is None:
        raise UserError("no tool gives one name for this machine's accelerators.")
    if find_device(name) is None:
        raise UserError(f"this machine has {name}, which config/devices.yaml lacks.")
    return find_machine(name, folder, per_node=count_accelerators())
