"""What a part states its memory and its time in: the operations and kernels that all parts use."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from snakelm.kernels import CPU_LOSS_CHUNK, LOSS_CHUNK, QUERY_TILE

if TYPE_CHECKING:
    from snakelm.hardware.diagnosis import Kernel
    from snakelm.kernels.attention import AttentionKind


class Operation(NamedTuple):
    """Bytes. `forward` and `backward` are alive while it runs, besides the residual stream."""

    kept: int  # for the backward pass
    forward: int = 0
    backward: int = 0
    weights: int = 0  # how many get their gradient here
    of_experts: bool = False  # whether it is among those of the routed experts


class AttentionCall(NamedTuple):
    """What the cost of an attention kernel depends on."""

    heads: int  # of all tensor-parallel ranks together
    head_size: int
    queries: int
    keys: int
    causal: bool  # then no key after its query is met
    prefix_lm: bool  # then there is a mask, but all keys are met
    biased: bool
    dropout: float
    fp32_scores: bool
    kv_heads: int  # the same
    window: int | None  # if it hides anything


@dataclass(frozen=True)
class Footprint:
    """Bytes of one micro-batch on one rank. A `width` is that of the whole model."""

    hidden_size: int
    samples: int
    itemsize: int  # of the working precision
    tensor: int
    sequence: bool
    attention: "AttentionKind"
    on_cpu: bool
    documents: bool = False  # whether there are masks between them
    context: int = 1
    expert: int = 1
    grouped_matmul: bool = False  # for the experts, in place of a loop
    expert_load: float = 1.0  # the tokens that this rank's experts get, over the mean of all ranks
    is_inference: bool = False

    @property
    def gathers_sequence(self) -> bool:
        return self.sequence and self.tensor > 1

    @property
    def has_dense_mask(self) -> bool:
        """Whether attention takes a mask or a bias for each pair of tokens, as PyTorch's does."""
        return self.attention == "fused" and not self.on_cpu

    def whole(self, length: int) -> int:
        return self.samples * length * self.hidden_size * self.itemsize

    def stream(self, length: int) -> int:
        """This rank's part of the residual stream."""
        return self.whole(length) // (self.tensor if self.sequence else 1)

    def split(self, length: int, width: int) -> int:
        return self.samples * length * width // self.tensor * self.itemsize

    def scores(self, heads: int, queries: int, keys: int) -> int:
        """How many there are."""
        return self.samples * heads // self.tensor * queries * keys

    def dropout(self, size: int, probability: float) -> Operation:
        """A CPU's mask holds numbers, and an accelerator's a byte for each."""
        if not probability:
            return Operation(0)
        return Operation(size if self.on_cpu else size // self.itemsize, 2 * size, size)

    def fused_attention(self, call: AttentionCall, inputs: int) -> Operation:
        """It keeps its inputs and its output. PyTorch's also keeps a mask, as numbers."""
        output = self.split(call.queries, call.heads * call.head_size)
        keys = self.split(call.keys, call.kv_heads * call.head_size)
        by_sample, mask, repeated = call.prefix_lm or self.documents, 0, 0
        if self.has_dense_mask and (by_sample or call.window):
            mask = (self.samples if by_sample else 1) * call.queries * call.keys * self.itemsize
        # Only flash attention takes fewer KV heads, and it takes neither a mask nor fp32.
        if self.has_dense_mask and keys < output and (mask or self.itemsize == 4):
            keys, repeated = output, 2 * output
        kept = 2 * output + 2 * keys + mask + 4 * self.scores(call.heads, call.queries, 1)
        return Operation(kept, inputs + repeated + output + mask, 2 * (output + 2 * keys))

    def tiled_attention(self, call: AttentionCall, inputs: int) -> Operation:
        """It keeps dense copies of its three inputs, and has one tile of scores at a time."""
        output = self.split(call.queries, call.heads * call.head_size)
        projected = output + 2 * self.split(call.keys, call.kv_heads * call.head_size)
        keys = min(call.keys, QUERY_TILE + call.window - 1) if call.window else call.keys
        scores = self.scores(call.heads, min(QUERY_TILE, call.queries), keys)
        softmax = 2 * scores * (4 if call.fp32_scores else self.itemsize)
        gradients = scores * (3 * self.itemsize + (call.dropout > 0))
        backward = projected + max(projected, output + max(softmax, gradients))
        return Operation(projected, inputs + projected + output + softmax, backward)

    def loss(self, length: int, rows: int) -> Operation:
        """The fused loss makes both its gradients in the forward pass, and keeps them."""
        whole, table = self.whole(length), rows * self.hidden_size
        chunk = min(self.samples * length, CPU_LOSS_CHUNK if self.on_cpu else LOSS_CHUNK)
        forward = 2 * whole + 4 * (table + chunk * rows)
        if self.itemsize < 4:
            forward += self.itemsize * (table + chunk * rows)
        return Operation(whole + table * self.itemsize, forward, whole, table)


class Timer(Protocol):
    """Adds up both passes over one micro-batch, on one tensor-parallel rank. The planner has it."""

    samples: int
    tensor: int
    context: int
    expert: int
    itemsize: int
    on_cpu: bool  # which has the kernels in C

    def stream(self, length: int) -> float:
        """This rank's elements of the residual stream."""

    def run(self, kernel: "Kernel", units: float) -> None: ...

    def move(self, forward: float, backward: float, kernels: float = 1) -> None:
        """Elements that each pass reads and writes."""

    def in_c(self, forward: float, backward: float, kernels: tuple[float, float] = (1, 1)) -> None:
        """The same, for so many of a CPU's kernels in C in each pass. A repeated one is half."""

    def matmul(self, m: int, k: int, n: int) -> None: ...

    def fp32_matmul(self, m: int, k: int, n: int) -> None:
        """Whatever the working precision."""

    def grouped_matmul(self, m: int, k: int, n: int, groups: int) -> None:
        """Each of so many equal groups of the `m` rows meets a weight of its own."""

    def share_group_sizes(self) -> None:
        """Before the grouped matmuls. The host may have to wait for them, and other ranks too."""

    def rms_norm(self, elements: float) -> None:
        """In one kernel."""

    def dropout(self, elements: float, probability: float) -> None: ...

    def attention(self, call: AttentionCall) -> None: ...

    def loss(self, length: int, rows: int) -> None:
        """With the output layer, which has so many rows on all ranks together."""

    def enter(self, length: int) -> None:
        """A tensor-parallel region."""

    def leave(self, length: int) -> None: ...

    def gather(self, elements: float) -> None:
        """So many in all, from the tensor-parallel ranks."""

    def all_to_all(self, axis: Literal["expert", "context"], elements: float) -> None:
        """So many on each rank, which keeps its own share of them."""

    def recompute_to_here(self) -> None:
        """Activation checkpointing stops at the last tensor that the backward pass needs."""
