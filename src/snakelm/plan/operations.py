"""The time of the operations that a model's parts name, as the kernels run them on one rank."""

import math
from dataclasses import dataclass
from typing import Literal

from snakelm.config import RunConfig
from snakelm.hardware.diagnosis import TIMED_HEAD_SIZE, Kernel
from snakelm.kernels import CPU_LOSS_CHUNK, LOSS_CHUNK, QUERY_TILE
from snakelm.models import training_attention
from snakelm.models.costs import AttentionCall
from snakelm.plan.network import Network
from snakelm.plan.rates import Rates

_FUSED_TILE = {True: 64, False: 128}  # of keys that a fused kernel skips together, by `is_cpu`
_MATMUL_TILE = 32  # an accelerator rounds each side of a matmul up to this
_LANES = 16  # of a CPU's widest vectors
_KERNEL_SECONDS = 4e-6  # the least that a kernel keeps an accelerator busy
_CALLS_PER_OPERATION = 3  # with the views and the Python around it
_CALLS_PER_EXCHANGE = 40  # through DTensor, which only parts of a sequence take
_CALLS_PER_ALL_TO_ALL = 12
_IN_C = ("attention", "gelu_tanh")
_WAIT_SECONDS = 2e-5  # for a few numbers to reach the host, and its next kernel the device


@dataclass(frozen=True)
class Cost:
    """Seconds of one pass over one micro-batch."""

    compute: float = 0.0
    communication: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.compute + other.compute, self.communication + other.communication)

    @property
    def seconds(self) -> float:
        return self.compute + self.communication


class Pass:
    """The host launches kernels ahead of an accelerator, so the slower of the two sets the pace."""

    def __init__(self, rates: Rates, direction: int) -> None:
        self.rates, self._direction = rates, direction
        self._device = self._calls = self._communication = 0.0
        self._before = Cost()  # up to the host's last wait

    def busy(self, seconds: float, kernels: float = 1, call: Kernel = "cold_call") -> None:
        """`call` is what starting each costs a CPU."""
        if self.rates.is_cpu:
            self._device += seconds + self.seconds_for(call, kernels)
        else:
            self._device += seconds + kernels * _KERNEL_SECONDS
            self._calls += kernels * _CALLS_PER_OPERATION

    def run(self, kernel: Kernel, units: float, kernels: float = 1) -> None:
        call: Kernel = "native_call" if kernel in _IN_C else "cold_call"
        self.busy(self.seconds_for(kernel, units), kernels, call)

    def move(self, size: float, kernels: float = 1, call: Kernel = "cold_call") -> None:
        """Read and write this many bytes in all."""
        self.busy(size * self.rates.kernels["stream"].forward, kernels, call)

    def exchange(self, seconds: float, calls: int = _CALLS_PER_EXCHANGE) -> None:
        self._communication += seconds
        if self.rates.is_cpu:
            self._communication += self.seconds_for("cold_call", calls / _CALLS_PER_OPERATION)
        else:
            self._calls += calls

    def call(self, calls: float) -> None:
        """Work of the host's alone."""
        self._calls += calls

    def wait_for_device(self) -> None:
        """The host loses its lead, so a slow host after this is not made up for by slow kernels."""
        if not self.rates.is_cpu:
            self._before = self.cost + Cost(_WAIT_SECONDS)
            self._device = self._calls = self._communication = 0.0

    def add(self, cost: Cost, times: float = 1) -> None:
        self._device += times * cost.compute
        self._communication += times * cost.communication

    def seconds_for(self, kernel: Kernel, units: float) -> float:
        return units * self.rates.kernels[kernel][self._direction]

    @property
    def cost(self) -> Cost:
        host = self.seconds_for("call", self._calls)
        if self.rates.is_cpu:
            return Cost(self._device + host, self._communication)
        busy = max(self._device, host - self._communication)
        return self._before + Cost(busy, self._communication)


class Operations:
    """The `Timer` that parts are given. It adds up both passes over one of a run's micro-batches.

    With masks between documents, none is taken to be short.
    """

    def __init__(self, run: RunConfig, rates: Rates, is_fused: bool, is_grouped: bool) -> None:
        layout, self.rates, self.network = run.parallel, rates, Network(rates, run.parallel)
        self.on_cpu, self.itemsize = rates.is_cpu, rates.item_bytes
        self.hidden_size, self.samples = run.model.hidden_size, run.micro_batch_size
        self.tensor, self.context, self.expert = layout.tensor, layout.context, layout.expert
        self.sequence = layout.sequence and layout.tensor > 1
        self.is_fused, self.is_grouped = is_fused, is_grouped
        self.documents = training_attention(run).documents
        self.forward, self.backward = Pass(rates, 0), Pass(rates, 1)
        self.recomputed = Cost()  # what activation checkpointing repeats of the forward pass

    def stream(self, length: int) -> float:
        return self.samples * length * self.hidden_size / (self.tensor if self.sequence else 1)

    def run(self, kernel: Kernel, units: float) -> None:
        for each in (self.forward, self.backward):
            each.run(kernel, units)

    def move(self, forward: float, backward: float, kernels: float = 1) -> None:
        self.forward.move(forward * self.itemsize, kernels)
        self.backward.move(backward * self.itemsize, kernels)

    def in_c(self, forward: float, backward: float, kernels: tuple[float, float] = (1, 1)) -> None:
        self.forward.move(forward * self.itemsize, kernels[0], "native_call")
        self.backward.move(backward * self.itemsize, kernels[1], "native_call")

    def matmul(self, m: int, k: int, n: int, count: int = 1) -> None:
        self._multiply(self._matmul_seconds(m, k, n, count))

    def fp32_matmul(self, m: int, k: int, n: int) -> None:
        if self.itemsize == 4:
            return self.matmul(m, k, n)
        self.move(3 * m * k, 6 * m * k, kernels=2)  # the casts
        self._multiply(self._matmul_seconds(m, k, n, rates=self.rates.in_precision("fp32")))

    def grouped_matmul(self, m: int, k: int, n: int, groups: int) -> None:
        seconds = self._matmul_seconds(m / groups, k, n, groups)
        self._multiply(seconds, 1 if self.is_grouped or self.on_cpu else groups)
        if self.is_grouped:  # the weights are stacked in each pass, and their gradients masked
            self.move(2 * groups * k * n, 4 * groups * k * n, kernels=2)
        if self.on_cpu:  # one call from autograd holds the loop
            self.forward.busy(0, groups)
            self.backward.busy(0, 2 * groups)
        for each in (self.forward, self.backward):
            each.call(groups * _CALLS_PER_OPERATION)

    def share_group_sizes(self) -> None:
        if self.expert > 1:
            self.forward.exchange(self.network.all_to_all(["expert"], 0), _CALLS_PER_ALL_TO_ALL)
        if self.expert > 1 or not self.is_grouped:
            self.forward.wait_for_device()

    def rms_norm(self, elements: float) -> None:
        if self.on_cpu:  # the doctor times PyTorch's, which there takes several steps
            self.in_c(2 * elements, 3 * elements)
        else:
            self.run("rms_norm", elements)

    def dropout(self, elements: float, probability: float) -> None:
        if probability:
            self.run("dropout", elements)

    def attention(self, call: AttentionCall) -> None:
        heads, size = self.samples * call.heads // self.tensor, call.head_size
        if self.is_fused:
            # PyTorch's kernel skips nothing once it is given a mask, or a bias that holds one.
            is_masked = call.biased or call.window is not None or self.documents
            tiles = _tiles(call, _FUSED_TILE[self.on_cpu], self.on_cpu or not is_masked)
            scores = heads * sum(q * k for q, k in tiles)
            if self.on_cpu:  # half of what the doctor times is the softmax, at any size of head
                size = (_LANES * math.ceil(size / _LANES) + TIMED_HEAD_SIZE) // 2
                for each in (self.forward, self.backward):  # these cost a score about a GELU
                    each.run("gelu_tanh", scores * (call.biased + (call.dropout > 0)), 0)
            self.run("attention", 4 * scores * size)
            return
        projected = heads * size * (call.queries + 2 * call.keys * call.kv_heads / call.heads)
        self.move(2 * projected, projected, kernels=3)  # dense copies, and zeroed gradients
        for rows, columns in _tiles(call, QUERY_TILE, skips=True):
            scores, before = heads * rows * columns, self.forward.cost
            self.matmul(rows, size, columns, heads)
            if call.biased:
                self.move(3 * scores, 2 * scores, kernels=2)
            if call.prefix_lm or call.window or self.documents:
                self.forward.run("mask", scores, 3)
            elif call.causal:  # only from the tile's diagonal on
                self.forward.run("mask", heads * rows * rows, 3)
            self.run("softmax", scores)
            self.dropout(scores, call.dropout)
            # The backward pass makes the weights again.
            self.backward.add(Cost(self.forward.cost.compute - before.compute))
            self.matmul(rows, columns, size, heads)
            self.move(2 * heads * size * rows, 2 * heads * size * (rows + columns))

    def loss(self, length: int, rows: int) -> None:
        """The forward pass makes the gradients too, a chunk of tokens at a time."""
        rates, tokens, hidden = self.rates, self.samples * length, self.hidden_size
        table, own, forward = rows * hidden / self.tensor, rows / self.tensor, self.forward
        chunks = math.ceil(tokens / (CPU_LOSS_CHUNK if rates.is_cpu else LOSS_CHUNK))
        self.enter(length)
        each = self._matmul_seconds(tokens / chunks, hidden, own)
        forward.busy(3 * chunks * each, 3 * chunks, "matmul_call")
        logits = tokens * own
        if self.itemsize == 4:  # log-softmax and exp, which a CPU does in one kernel
            if rates.is_cpu:
                forward.move(8 * logits + 4 * table * (chunks - 1), 12 * chunks)
            else:
                forward.run("softmax", 2 * logits, 12 * chunks)
                forward.move(4 * table * (1 + chunks))
        else:  # those, in fp32, and the casts around them
            forward.move(36 * logits + table * (10 + 10 * chunks), 15 * chunks)
        if self.tensor > 1:
            forward.move(8 * logits, 8 * chunks)
            each = rates.within_node.gather(8 * self.tensor * tokens / chunks, self.tensor)
            forward.exchange(chunks * each, chunks * _CALLS_PER_OPERATION)
        self.backward.move(2 * self.itemsize * (table + tokens * hidden), 2)

    def enter(self, length: int) -> None:
        self._cross(length, summing=self.backward, other=self.forward)

    def leave(self, length: int) -> None:
        self._cross(length, summing=self.forward, other=self.backward)

    def gather(self, elements: float) -> None:
        link, size = self.rates.within_node, elements * self.itemsize
        self.forward.exchange(link.gather(size, self.tensor), 2 * _CALLS_PER_OPERATION)
        self.backward.exchange(link.reduce_scatter(size, self.tensor))
        self.move(2 * elements, 4 * elements, kernels=2)  # the parts lie along the last axis

    def all_to_all(self, axis: Literal["expert", "context"], elements: float) -> None:
        seconds = self.network.all_to_all([axis], elements * self.itemsize)
        for each in (self.forward, self.backward):
            each.exchange(seconds, _CALLS_PER_ALL_TO_ALL)

    def recompute_to_here(self) -> None:
        self.recomputed = self.forward.cost

    def _multiply(self, seconds: float, kernels: int = 1) -> None:
        rate = self.rates.kernels["product"]
        self.forward.busy(seconds, kernels, "matmul_call")
        calls = kernels if self.on_cpu else 2 * kernels  # a CPU's figure is for both gradients
        self.backward.busy(seconds * rate.backward / rate.forward, calls, "matmul_call")

    def _matmul_seconds(
        self, m: float, k: float, n: float, count: float = 1, rates: Rates | None = None
    ) -> float:
        rates = rates or self.rates
        size = count * rates.item_bytes * (m * k + k * n + m * n)
        traffic = size * rates.kernels["stream"].forward
        if not rates.is_cpu:
            m, k, n = (_MATMUL_TILE * math.ceil(side / _MATMUL_TILE) for side in (m, k, n))
        arithmetic = 2 * count * m * k * n * rates.kernels["product"].forward
        return arithmetic + traffic if rates.is_cpu else max(arithmetic, traffic)

    def _cross(self, length: int, summing: Pass, other: Pass) -> None:
        """Into or out of a tensor-parallel region. One direction sums over the ranks."""
        if self.tensor == 1:
            return
        link = self.rates.within_node
        size = self.samples * length * self.hidden_size * self.itemsize
        calls = 2 * _CALLS_PER_OPERATION
        if self.sequence:
            for each, collective in ((summing, link.reduce_scatter), (other, link.gather)):
                each.exchange(collective(size, self.tensor))
                each.move(2 * size)  # the parts are cut along the second axis, and so are copied
        else:
            summing.exchange(link.all_reduce(size, self.tensor), calls)
            summing.move(2 * size)
            other.exchange(0, calls)


def _tiles(call: AttentionCall, tile: int, skips: bool) -> list[tuple[int, int]]:
    """Each tile's queries, and the keys that they meet."""

    def keys(start: int) -> int:
        too_early = max(0, start - call.window + 1) if call.window else 0
        return min(start + tile, call.keys) - too_early if skips and call.causal else call.keys

    return [
        (min(tile, call.queries - start), keys(start)) for start in range(0, call.queries, tile)
    ]
