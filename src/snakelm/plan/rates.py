"""What one rank can do in a second: measured where it was, and otherwise assumed, and said so."""

import math
from dataclasses import replace
from functools import cached_property
from statistics import median

from snakelm.config import Precision
from snakelm.core.errors import UserError
from snakelm.hardware.cores import cores_of_a_rank
from snakelm.hardware.diagnosis import AllReduce, Kernel, Passes
from snakelm.hardware.table import Rate
from snakelm.plan.link import Link
from snakelm.plan.machine import ITEM_BYTES, Machine

_OF_PEAK = 0.7  # what a model's matmuls reach of a data sheet's figure
_OF_CEILING = 0.9  # and of the fastest matmul that was timed
_OF_CPU_CEILING = 0.75  # which is of one large square, at the best moment so far
_OF_BANDWIDTH = 0.8
_OF_LINK = 0.7  # what an all-reduce reaches
_FUSED_ATTENTION = 0.6  # of the matmuls' rate. Its backward pass makes 2.5 times the FLOPs
_CALL_SECONDS = {"cpu": 3e-6, "cuda": 5e-6}
_CORE_FLOPS, _EMULATED_CORE_FLOPS, _CORE_BYTES = 50e9, 2e9, 10e9  # of a CPU that was not measured
_UNKNOWN_BYTES_PER_FLOP = 0.005
# A CPU is bound by its arithmetic in these. Seconds for an element, on one core.
_CORE_SECONDS: dict[Kernel, Passes] = {
    "gelu": Passes(1e-9, 2e-9),
    "gelu_tanh": Passes(1e-9, 1e-9),
    "dropout": Passes(8e-9, 1e-9),
}
_CPU_CALL_SECONDS: dict[Kernel, float] = {
    "cold_call": 5e-5,
    "native_call": 2e-4,
    "matmul_call": 2e-4,
}
_SERIAL = ("call", "dropout", *_CPU_CALL_SECONDS)  # they get nothing from more cores


class Rates:
    """Of one of `sharers` ranks on a host. Only on a CPU do they slow each other down."""

    def __init__(self, machine: Machine, precision: Precision, sharers: int) -> None:
        self.machine, self.precision, self.item_bytes = machine, precision, ITEM_BYTES[precision]
        self.is_cpu, self.sharers = machine.is_cpu, sharers if machine.is_cpu else 1
        self.assumptions: list[str] = []  # grows as rates are asked for
        self._by_precision = {precision: self}
        self._examined = machine.diagnosis.ranks if machine.diagnosis else []
        hosts = len({rank.host for rank in self._examined}) or 1
        # The doctor's ranks shared their host too.
        counted = (rank.kernels.cores for rank in self._examined if rank.kernels)
        cores = next(filter(None, counted), machine.cores)
        then = cores_of_a_rank(cores, len(self._examined) // hosts or 1)
        now = cores_of_a_rank(cores, self.sharers)
        self._crowding = then / now if self.is_cpu else 1.0
        self._serial_crowding = min(then, 1) / min(now, 1) if self.is_cpu else 1.0

    def in_precision(self, precision: Precision) -> "Rates":
        if precision not in self._by_precision:
            other = self._by_precision[precision] = Rates(self.machine, precision, self.sharers)
            other.assumptions = self.assumptions  # the plan lists both
        return self._by_precision[precision]

    @cached_property
    def kernels(self) -> dict[Kernel, Passes]:
        records = [r.kernels for r in self._examined if r.kernels]
        measured = [each.seconds for each in records if each.precision == self.precision]
        if not measured:
            assumed = self._kernels_from(self._matmul_flops(), self.bandwidth)
            self.assumptions.append(
                f"Fused attention reaches {_FUSED_ATTENTION:.0%} of the matmuls' rate, and a call "
                f"from Python takes {1e6 * assumed['call'].forward:g} us. Other operations take "
                f"as long as their bytes{', or a guess for each element' * self.is_cpu}."
            )
            return assumed
        rates: dict[Kernel, Passes] = {}
        for kernel in set.intersection(*map(set, measured)):
            factor = self._serial_crowding if kernel in _SERIAL else self._crowding
            passes = zip(*(each[kernel] for each in measured), strict=True)
            rates[kernel] = Passes(*(factor * median(each) for each in passes))
        flops, stream = 1 / rates["product"].forward, 1 / rates["stream"].forward
        self.assumptions.append(
            f"The doctor timed each kind of operation in {self.precision}, on {len(measured)} "
            f"rank(s). A rank here multiplies at {_flops(flops)} and adds at {_bytes(stream)}."
        )
        if self.is_cpu and not _CPU_CALL_SECONDS.keys() <= rates.keys():
            self.assumptions.append("The cost of a call is a guess. Run the doctor again.")
        return self._kernels_from(flops, stream) | rates

    @cached_property
    def peak_flops(self) -> float:
        """MFU's divisor: the table's peak, or else the fastest matmul measured or assumed."""
        spec = self.machine.spec
        if spec and (peak := spec.peak_flops(self.precision)):
            return peak
        if ceiling := self.machine.ceiling(self.precision):
            return ceiling / self.sharers
        self.assumptions.append(
            f"MFU is against the matmuls' rate, for want of a {self.precision} peak."
        )
        return 1 / self.kernels["product"].forward

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second, from memory."""
        machine, spec = self.machine, self.machine.spec
        if machine.profile:
            rate = machine.profile.memory_bytes_per_second / self.sharers
            basis = "as the GEMM profile measured"
        elif spec and spec.bandwidth_gb_per_second:
            rate = _OF_BANDWIDTH * spec.bandwidth_gb_per_second * 1e9
            basis = f"{_OF_BANDWIDTH:.0%} of the table's {spec.bandwidth_gb_per_second:g} GB/s"
        elif spec and spec.planning.memory:
            rate = _OF_BANDWIDTH * spec.planning.memory.gb_per_second * 1e9
            basis = f"{_OF_BANDWIDTH:.0%} of {_cited(spec.planning.memory)}"
        elif streams := [r.kernels.seconds["stream"].forward for r in self._examined if r.kernels]:
            rate, basis = 1 / (median(streams) * self._crowding), "as the doctor measured"
        elif spec and spec.tflops:
            rate = _UNKNOWN_BYTES_PER_FLOP * max(spec.tflops.values()) * 1e12
            basis = "a guess from the peak. Set bandwidth_gb_per_second in config/devices.yaml"
        else:
            rate, basis = _CORE_BYTES * machine.cores / self.sharers, "a guess"
        self.assumptions.append(f"Memory is read at {_bytes(rate)}, {basis}.")
        return rate

    @cached_property
    def within_node(self) -> Link:
        spec, diagnosis = self.machine.spec, self.machine.diagnosis
        guess = Link(1e9, 3e-4) if self.is_cpu else Link(10e9, 1e-5)
        measured = diagnosis.within_node if diagnosis else None
        listed = spec.planning.link if spec else None
        return self._link("Within a node", measured, listed, guess)

    @cached_property
    def between_nodes(self) -> Link:
        """All that one node has, which its groups of ranks share."""
        spec, diagnosis = self.machine.spec, self.machine.diagnosis
        guess = Link(1e9, 3e-4) if self.is_cpu else Link(_OF_LINK * 12.5e9, 3e-5)
        measured = diagnosis.between_nodes if diagnosis else None
        listed = spec.planning.network if spec else None
        return self._link("Between nodes", measured, listed, guess)

    @cached_property
    def lag(self) -> float:
        """What CPU ranks wait for the slowest, as a share of the time that they compute."""
        diagnosis = self.machine.diagnosis
        measured = diagnosis and (diagnosis.between_nodes or diagnosis.within_node)
        if not (measured and measured.lockstep):
            return 0.0
        self.assumptions.append(
            f"Ranks wait {measured.lockstep.lag:.0%} of their time for the slowest, as the "
            "doctor's did. It also timed each kind of collective between matmuls."
        )
        return measured.lockstep.lag

    def _link(
        self, where: str, measured: AllReduce | None, listed: Rate | None, guess: Link
    ) -> Link:
        link, basis = guess, "a guess, which `snakelm doctor` would replace"
        if measured:
            step = measured.latency_seconds / math.log2(measured.ranks)
            link = Link(measured.bus_bytes_per_second, step, lockstep=measured.lockstep)
            basis = f"as the doctor measured on {measured.ranks} ranks"
        elif listed:
            assert self.machine.spec is not None
            doublings = max(1, math.log2(self.machine.spec.planning.devices_per_node))
            step = listed.latency_us * 1e-6 / doublings if listed.latency_us else guess.step_seconds
            link = Link(_OF_LINK * listed.gb_per_second * 1e9, step)
            basis = f"{_OF_LINK:.0%} of {_cited(listed)}"
        self.assumptions.append(
            f"{where}, an all-reduce takes {link.step_seconds * 1e6:,.0f} us for each doubling of "
            f"its ranks and moves {_bytes(link.bytes_per_second)}, {basis}."
        )
        return replace(link, is_gloo=self.is_cpu)

    def _matmul_flops(self) -> float:
        machine, precision, spec = self.machine, self.precision, self.machine.spec
        examined = [r.gemm_flops[precision] for r in self._examined if precision in r.gemm_flops]
        if ceiling := machine.ceiling(precision):
            share = _OF_CPU_CEILING if self.is_cpu else _OF_CEILING
            flops, basis = (
                share * ceiling / self.sharers,
                f"{share:.0%} of the measured GEMM ceiling",
            )
        elif examined:
            flops = _OF_CEILING * min(examined) / self._crowding
            basis = f"{_OF_CEILING:.0%} of what the doctor measured on the slowest rank"
        elif spec and (peak := spec.peak_flops(precision)):
            flops, origin = _OF_PEAK * peak, spec.origin(precision)
            basis = (
                f"{_OF_PEAK:.0%} of the table's {_flops(peak)} ({origin.confidence} confidence: "
                f"{origin.source})"
            )
        elif spec and spec.tflops:
            flops = _OF_PEAK * min(spec.tflops.values()) * 1e12
            basis = f"{_OF_PEAK:.0%} of the table's lowest peak, as if {precision} were emulated"
        elif self.is_cpu:
            each = _CORE_FLOPS if self.item_bytes == 4 else _EMULATED_CORE_FLOPS
            flops = each * machine.cores / self.sharers
            basis = f"a guess for {machine.cores} cores, which `snakelm doctor` would replace"
        else:
            raise UserError(
                f"no {precision} rate is known for {machine.device.name}. Choose another "
                "train.precision or inference.dtype, or add one to config/devices.yaml."
            )
        self.assumptions.append(f"Matmuls in {precision} run at {_flops(flops)}, {basis}.")
        return flops

    def _kernels_from(self, flops: float, bandwidth: float) -> dict[Kernel, Passes]:
        """All but the matmuls are bound by the bytes that they read and write."""
        item = self.item_bytes
        cast = 0 if item == 4 else 4 + item  # softmax works in fp32
        traffic: dict[Kernel, tuple[int, int]] = {
            "stream": (1, 0),
            "layer_norm": (2 * item, 5 * item),
            "rms_norm": (2 * item, 5 * item),
            "gelu": (2 * item, 3 * item),
            "gelu_tanh": (2 * item, 3 * item),
            "softmax": (item + 4 + cast, 8 + item + cast),
            "mask": (2 * item, 4 * item),
            "dropout": (2 * item + 1, 2 * item + 1),
            "adamw": (36, 0),
        }
        call, fused = _CALL_SECONDS[self.machine.device.type], _FUSED_ATTENTION * flops
        rates = {k: Passes(f / bandwidth, b / bandwidth) for k, (f, b) in traffic.items()}
        rates["product"] = Passes(1 / flops, 2 / flops)
        rates["attention"], rates["call"] = Passes(1 / fused, 2.5 / fused), Passes(call, call)
        if self.is_cpu:
            share = self.sharers / self.machine.cores
            rates |= {k: Passes(f * share, b * share) for k, (f, b) in _CORE_SECONDS.items()}
            turns = max(1, share)
            rates |= {k: Passes(s * turns, s * turns) for k, s in _CPU_CALL_SECONDS.items()}
        return rates


def _cited(rate: Rate) -> str:
    return f"{rate.gb_per_second:g} GB/s ({rate.confidence} confidence: {rate.source})"


def _flops(rate: float) -> str:
    return f"{rate / 1e12:.4g} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.3g} GFLOP/s"


def _bytes(rate: float) -> str:
    return f"{rate / 1e9:,.4g} GB/s"
