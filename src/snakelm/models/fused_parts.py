"""Parts on `kernels/elementwise.py`, whose output the matmul after them does not keep.

The backward pass makes it again. They round otherwise than the plain parts that they stand in for.
"""

from dataclasses import dataclass

from snakelm.models.costs import Footprint, Operation, Timer
from snakelm.models.parts import MLPSpec, NormSpec


@dataclass(frozen=True, eq=False)
class FusedRMSNormSpec(NormSpec):
    rms: bool = True

    is_recomputed = True

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        stream = sizes.stream(length)
        return [Operation(stream, stream, 2 * stream)]

    def time(self, timer: Timer, length: int) -> None:
        stream = timer.stream(length)
        timer.rms_norm(stream)
        if timer.on_cpu:
            timer.in_c(0, 2 * stream, kernels=(0, 0.5))
        else:
            timer.move(0, 2 * stream, kernels=0.5)


@dataclass(frozen=True, eq=False)
class SwiGLUSpec(MLPSpec):
    gated: bool = True

    def __post_init__(self) -> None:
        if not self.gated or self.dropout or self.activation != "silu":
            raise ValueError("a SwiGLU is gated by silu, and has no dropout. Use an MLPSpec")

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        up, down = self.projections.values()
        units, whole = sizes.split(length, down.inputs), sizes.whole(length)
        gating = Operation(2 * units, 2 * whole + 3 * units, (3 if sizes.on_cpu else 4) * units)
        return [*up.memory(sizes, length), gating, *down.memory(sizes, length, keeps_input=False)]

    def time(self, timer: Timer, length: int) -> None:
        up, down = self.projections.values()
        up.time(timer, length)
        self.time_gating(timer, timer.samples * length)
        timer.recompute_to_here()
        down.time(timer, length)

    def time_gating(self, timer: Timer, rows: int) -> None:
        units = rows * self.projections["down"].inputs / timer.tensor
        if timer.on_cpu:
            timer.in_c(3 * units, (3 + 5) * units, kernels=(1, 1.5))
        else:  # each kernel passes over both halves, to read or to write one
            timer.move(7 * units, (7 + 17) * units, kernels=4)
