"""The parts of a layer. Each gives its weights, FLOPs, memory and timed operations.

`layers.py` and `decoder.py` build the modules from these, and a change there needs its counterpart
here. FLOPs count matmuls alone, and a multiply-add as 2.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from snakelm.config import ModelConfig
from snakelm.config.model import Activation
from snakelm.config.rope import RopeScaling
from snakelm.models.costs import AttentionCall, Footprint, Operation, Timer
from snakelm.models.sharding import Fused, Weight, Weights, under


class Part(ABC):
    """A `length` is the number of tokens of one sample that pass through it, on one rank."""

    @abstractmethod
    def weights(self) -> Weights:
        """By their names within its module."""

    def flops(self, length: int) -> int:
        """Of the forward pass, for one sample."""
        return 0

    @abstractmethod
    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        """In the order of the forward pass."""

    @abstractmethod
    def time(self, timer: Timer, length: int) -> None:
        """Tell `timer` its operations, in the same order."""


@dataclass(frozen=True, eq=False)
class NormSpec(Part):
    """LayerNorm or RMSNorm, over the residual stream."""

    config: ModelConfig
    rms: bool = False

    is_recomputed = False  # whether the backward pass makes its output again

    def weights(self) -> Weights:
        shape = (self.config.hidden_size,)
        return {"weight": Weight(shape, mean=1.0)} | ({} if self.rms else {"bias": Weight(shape)})

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        stream = sizes.stream(length)
        if self.rms and sizes.on_cpu:  # it takes several steps, in fp32
            wide = stream * 4 // sizes.itemsize
            return [Operation(2 * wide, 2 * wide, 3 * wide)]
        return [Operation(stream + 8 * sizes.samples * length, stream, 2 * stream)]

    def time(self, timer: Timer, length: int) -> None:
        timer.run("rms_norm" if self.rms else "layer_norm", timer.stream(length))


@dataclass(frozen=True, eq=False)
class LinearSpec(Part):
    """A column-parallel one reads the residual stream, and a row-parallel one writes to it."""

    parallel: Literal["column", "row"]
    inputs: int
    outputs: int
    std: float
    bias: bool
    fused: Fused | None = None

    @cached_property
    def weight(self) -> Weight:
        shape, axis = (self.outputs, self.inputs), 0 if self.parallel == "column" else 1
        return Weight(shape, axis, self.fused, std=self.std, quantizable=True, hidden=True)

    def weights(self) -> Weights:
        bias = Weight((self.outputs,), 0 if self.parallel == "column" else None, self.fused)
        return {"weight": self.weight} | ({"bias": bias} if self.bias else {})

    def flops(self, length: int) -> int:
        return 2 * length * self.inputs * self.outputs

    def memory(self, sizes: Footprint, length: int, keeps_input: bool = True) -> list[Operation]:
        """It need not keep an input that another operation keeps."""
        whole, weights = sizes.whole(length), self.inputs * self.outputs // sizes.tensor
        if self.parallel == "column":
            own = sizes.split(length, self.outputs)
            summed = sizes.stream(length) if sizes.tensor > 1 else 0
            return [Operation(whole * keeps_input, whole + own, whole + max(own, summed), weights)]
        own, gathered = sizes.split(length, self.inputs), whole * sizes.gathers_sequence
        return [Operation(own * keeps_input, own + 2 * whole, own + gathered, weights)]

    def time(self, timer: Timer, length: int) -> None:
        (n, k), rows = self.weight.local_shape(timer.tensor), timer.samples * length
        if self.parallel == "column":
            timer.enter(length)
        timer.matmul(rows, k, n)
        if self.bias:  # it is copied into the output first, and its gradient is a sum
            timer.move(rows * n, rows * n, kernels=0.5)
        if self.parallel == "row":
            timer.leave(length)


@dataclass(frozen=True, eq=False)
class AttentionSpec(Part):
    """Self-attention, with one projection for queries, keys and values."""

    config: ModelConfig
    bias: bool = True  # of the projections
    out_bias: bool | None = None  # of the last one, if that differs
    kv_heads: int | None = None  # if there are fewer than query heads
    qk_norm: bool = False  # an RMSNorm over each head of the queries and the keys
    window: int | None = None  # a sliding one: how many keys a query sees at most
    causal: bool = True
    prefix_lm: bool = False  # whether the first tokens see each other both ways all the same
    rotary_base: float | None = None  # of rotary position embeddings, if there are any
    rotary_scaling: RopeScaling | None = None
    fp32_scores: bool = False  # for a model whose scores outgrow fp16, the more so the deeper
    upcast: bool = False  # for one whose scores are so large that 16 bits lose their differences

    relative_bias = False  # whether positions are a bias on the scores, and so have no limit

    @property
    def width(self) -> int:
        """Of the queries."""
        return self.config.heads * self.config.head_size

    @property
    def group_size(self) -> int:
        """The query heads that read one KV head."""
        return self.config.heads // (self.kv_heads or self.config.heads)

    def local_group_size(self, tensor: int) -> int:
        """On a tensor-parallel rank. Where a cut parts a group, each part has its own KV head."""
        return math.gcd(self.group_size, self.config.heads // tensor)

    def gathers_heads(self, tensor: int) -> bool:
        """Whether tensor-parallel ranks share KV heads, and so exchange the QKV matmul's output."""
        return self.local_group_size(tensor) < self.group_size

    def kv_width(self, tensor: int) -> int:
        """Of the keys, or the values, on all tensor-parallel ranks together."""
        return self.width // self.local_group_size(tensor)

    @cached_property
    def projections(self) -> dict[str, LinearSpec]:
        """By their modules' names. `out` comes last."""
        config, hidden, size = self.config, self.config.hidden_size, self.config.head_size
        fused = Fused((self.group_size * size, size, size), config.heads // self.group_size)
        rows = self.width + 2 * self.kv_width(1)
        out_bias = self.bias if self.out_bias is None else self.out_bias
        return {
            "qkv": LinearSpec("column", hidden, rows, config.init_std, self.bias, fused),
            "out": LinearSpec("row", self.width, hidden, _residual_std(config), out_bias),
        }

    def window_within(self, length: int) -> int | None:
        """The window, if it hides anything of a text so long."""
        return self.window if self.window and self.window < length else None

    def keys(self, length: int) -> int:
        """How many keys `length` queries meet."""
        return length

    def inputs(self, length: int) -> list[tuple[LinearSpec, int]]:
        """The projections before the kernel, each with the tokens that it reads."""
        return [(self.projections["qkv"], length)]

    def call(self, length: int, tensor: int, context: int = 1) -> AttentionCall:
        """Context-parallel ranks each give the kernel all the tokens, and some of the heads."""
        heads, length = self.config.heads // context, length * context
        return AttentionCall(
            heads,
            self.config.head_size,
            length,
            self.keys(length),
            causal=self.causal and not self.prefix_lm,
            prefix_lm=self.prefix_lm,
            biased=self.relative_bias,
            dropout=self.config.dropout_at("attention"),
            fp32_scores=self.fp32_scores or self.upcast,
            kv_heads=heads // self.local_group_size(tensor * context),
            window=self.window_within(length),
        )

    def weights(self) -> Weights:
        gain = Weight((self.config.head_size,), mean=1.0, partial_gradient=True)
        norms = {"query_norm.weight": gain, "key_norm.weight": gain} if self.qk_norm else {}
        return weights_of(self.projections.items()) | norms

    def flops(self, length: int) -> int:
        inputs = sum(linear.flops(tokens) for linear, tokens in self.inputs(length))
        return inputs + self.kernel_flops(length) + self.projections["out"].flops(length)

    def kernel_flops(self, length: int) -> int:
        """Of all scores, masked ones included."""
        return 4 * length * self.keys(length) * self.width

    def masked_flops(self, length: int) -> int:
        """Those of `kernel_flops` that go to later keys, or to keys before the window."""
        too_early = max(0, length - (self.window or length)) ** 2
        return 2 * (length * self.keys(length) + too_early) * self.width if self.causal else 0

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        (qkv, out), whole = self.projections.values(), sizes.whole(length)
        queries = sizes.split(length, self.width)
        keys = sizes.split(length, self.kv_width(sizes.tensor))
        projected, operations = queries + 2 * keys, qkv.memory(sizes, length)
        if self.gathers_heads(sizes.tensor):  # in parts, and joined
            own = sizes.split(length, qkv.outputs)
            gathered = own * sizes.tensor
            operations.append(Operation(0, whole + own + 2 * gathered, projected + 2 * gathered))
        if self.qk_norm:
            normed = queries + keys
            operations.append(Operation(normed, whole + projected + 2 * normed, 2 * projected))
        if self.rotary_base is not None:  # PyTorch's passes through fp32
            steps = 0 if sizes.on_cpu else 2 * queries * 4 // sizes.itemsize
            operations.append(Operation(0, whole + 2 * projected + steps, 2 * projected))
        call, inputs = self.call(length, sizes.tensor, sizes.context), whole + projected
        back = []
        if sizes.context > 1:  # each way, a dense copy is sent and another arrives
            copied = sizes.split(length, self.kv_width(sizes.tensor * sizes.context))
            sent, inputs = queries + 2 * copied, inputs + 2 * copied * (copied > keys)
            operations.append(Operation(0, inputs + 2 * sent, 2 * sent))
            back, inputs = [Operation(0, inputs + 2 * queries, 3 * queries)], inputs + sent
        is_fused = sizes.attention == "fused"
        kernel = (sizes.fused_attention if is_fused else sizes.tiled_attention)(call, inputs)
        keeps_input = sizes.context > 1 or not is_fused
        return [*operations, kernel, *back, *out.memory(sizes, length, keeps_input)]

    def shared_bytes(self, sizes: Footprint, length: int) -> int:
        """Of what is made once, for this part in all the layers of a stack."""
        return 0

    def cache_bytes(self, sizes: Footprint, tokens: int) -> int:
        """Of its KV cache."""
        return 2 * sizes.split(tokens, self.kv_width(sizes.tensor))

    def time(self, timer: Timer, length: int) -> None:
        call = self.call(length, timer.tensor, timer.context)
        queries = timer.samples * length * self.width / timer.tensor
        keys = timer.samples * self.keys(length) * self.kv_width(timer.tensor) / timer.tensor
        for linear, tokens in self.inputs(length):
            linear.time(timer, tokens)
        if self.gathers_heads(timer.tensor):
            timer.gather(timer.samples * length * self.projections["qkv"].outputs)
            timer.move(2 * (queries + 2 * keys), 0)
        if self.qk_norm:  # of dense copies
            timer.move(2 * (queries + keys), 0)
            timer.rms_norm(queries)
            timer.rms_norm(keys)
        if self.rotary_base is not None and timer.on_cpu and timer.itemsize == 4:
            timer.in_c(2 * (queries + 2 * keys), 2 * (queries + keys), kernels=(1.5, 1.5))
        elif self.rotary_base is not None:  # on queries and keys, in fp32
            rotated = (queries + keys) * 4 / timer.itemsize
            timer.move(9 * rotated + 2 * keys, 12 * rotated, kernels=14)
        if timer.context > 1:
            sent = queries * (1 + 2 * call.kv_heads / call.heads)
            timer.move(2 * sent, 2 * sent, kernels=6)
            timer.all_to_all("context", sent)
        timer.attention(call)
        if timer.context > 1:
            timer.all_to_all("context", queries)
            timer.move(4 * queries, 4 * queries, kernels=3)
        # Heads are joined, and the three gradients are laid out as their weight is.
        timer.move(2 * queries, 4 * (queries + 2 * keys), kernels=2)
        self.projections["out"].time(timer, length)


@dataclass(frozen=True, eq=False)
class MLPSpec(Part):
    config: ModelConfig
    gated: bool = False
    bias: bool = True
    dropout: float = 0.0  # on the hidden units
    stds: tuple[float, float] | None = None  # of `up` and `down`, in place of `init_std`
    units: int | None = None  # in place of `ffn_size`

    @cached_property
    def projections(self) -> dict[str, LinearSpec]:
        config, hidden, ffn = (
            self.config,
            self.config.hidden_size,
            self.units or self.config.ffn_size,
        )
        up_std, down_std = self.stds or (config.init_std, _residual_std(config))
        rows, fused = (2 * ffn, Fused((1, 1), ffn)) if self.gated else (ffn, None)
        return {
            "up": LinearSpec("column", hidden, rows, up_std, self.bias, fused),
            "down": LinearSpec("row", ffn, hidden, down_std, self.bias),
        }

    @property
    def activation(self) -> Activation:
        return self.config.activation

    def weights(self) -> Weights:
        return weights_of(self.projections.items())

    def flops(self, length: int) -> int:
        return sum(linear.flops(length) for linear in self.projections.values())

    def memory(self, sizes: Footprint, length: int) -> list[Operation]:
        up, down = self.projections.values()
        units, whole = sizes.split(length, down.inputs), sizes.whole(length)
        is_relu = self.activation == "relu"
        if self.gated:  # both halves, the gate's dense copy, and its activation
            activation = Operation((3 if is_relu else 4) * units, whole + 4 * units, 3 * units)
        else:
            activation = Operation(units, whole + 2 * units, 2 * units)
        is_kept_already = is_relu and not self.gated and not self.dropout  # ReLU keeps its output
        return [
            *up.memory(sizes, length),
            activation,
            sizes.dropout(units, self.dropout),
            *down.memory(sizes, length, not is_kept_already),
        ]

    def time(self, timer: Timer, length: int) -> None:
        (up, down), activation = self.projections.values(), self.activation
        units = timer.samples * length * down.inputs / timer.tensor
        up.time(timer, length)
        if activation == "relu" or activation == "silu":
            timer.move(2 * units, 3 * units)
        else:
            timer.run(activation, units)
        if self.gated:  # the gate is copied and multiplied, and both halves' gradients interleaved
            timer.move(6 * units, 12 * units, kernels=2)
        if self.gated and timer.on_cpu:  # which takes strided elements one by one, as masked ones
            timer.run("mask", 2 * units)
        timer.dropout(units, self.dropout)
        timer.recompute_to_here()
        down.time(timer, length)


def weights_of(modules: Iterable[tuple[str, Part]]) -> Weights:
    return {k: w for name, part in modules for k, w in under(name, part.weights()).items()}


def _residual_std(config: ModelConfig) -> float:
    """Each layer adds to the residual stream twice. This keeps the sum's size level with depth."""
    return config.init_std / math.sqrt(2 * config.layers)
