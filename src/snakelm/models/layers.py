"""Modules that all families share. `snakelm.parallel.tensor` has their sharded forms."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol, SupportsInt

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snakelm.kernels.cross_entropy import linear_cross_entropy
from snakelm.kernels.elementwise import gelu_tanh, rms_norm, swiglu
from snakelm.kernels.matmul import Recompute, linear
from snakelm.kernels.private import uncompiled
from snakelm.kernels.tiled_attention import default_generator
from snakelm.models.fused_parts import FusedRMSNormSpec, SwiGLUSpec
from snakelm.models.parts import LinearSpec, MLPSpec, NormSpec
from snakelm.models.sharding import Weight
from snakelm.models.spec import ModelSpec

# (input, weight, bias) -> output. Inference puts the fastest one for each shape in its place.
Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# What a module of a model with an encoder works on. In generation the source passes only once.
Side = Literal["source", "target"]

KeysAndValues = tuple[Tensor, Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
}


class FusedRMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def make_norm(spec: NormSpec) -> nn.Module:
    plain = nn.RMSNorm if spec.rms else nn.LayerNorm
    kind = FusedRMSNorm if isinstance(spec, FusedRMSNormSpec) else plain
    return kind(spec.config.hidden_size, spec.config.norm_epsilon)


def normalise(norm: nn.Module, x: Tensor) -> tuple[Tensor, Recompute | None]:
    """For the matmul that follows."""
    if not isinstance(norm, FusedRMSNorm):
        return norm(x), None
    return norm(x), Recompute(partial(rms_norm, epsilon=norm.eps), (x, norm.weight))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.multiply: Multiply = linear

    @staticmethod
    def of(spec: LinearSpec) -> "Linear":
        return Linear(spec.inputs, spec.outputs, spec.bias)

    def forward(self, x: Tensor, recompute: Recompute | None = None) -> Tensor:
        return self.matmul(x, self.bias, recompute)

    def matmul(self, x: Tensor, bias: Tensor | None, recompute: Recompute | None) -> Tensor:
        if recompute is not None and x.requires_grad:
            return linear(x, self.weight, bias, recompute)
        return self.multiply(x, self.weight, bias)


class Embedding(nn.Module):
    """A table of rows, which can also be the output layer. Rows from `size` on are padding."""

    def __init__(self, size: int, rows: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.rows = range(rows)  # of the whole table, that this one holds
        self.compiles_loss, self.z_loss = False, 0.0
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.multiply: Multiply = linear
        self.look_up: Callable[[Tensor, Tensor], Tensor] = F.embedding  # (ids, weight)

    @staticmethod
    def of(table: Weight) -> "Embedding":
        rows, width = table.shape
        return Embedding(table.real_rows or rows, rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids, self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.multiply(hidden, self.weight, None)[..., : self.size]

    def loss(self, hidden: Tensor, labels: Tensor, scale: float) -> Tensor:
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        return linear_cross_entropy(
            hidden,
            self.weight,
            labels,
            self.size,
            scale,
            z_loss=self.z_loss,
            compiled=self.compiles_loss,
        )


class Dropout(nn.Module):
    """Dropout whose mask follows from the micro-batch's seed and the place in the model.

    It keeps no state, so recomputing, resuming or moving a layer to another stage repeats the mask.
    """

    def __init__(self, probability: float, place: str, per_head: bool = False) -> None:
        super().__init__()
        self.probability = probability
        self.place = place
        self.per_head = per_head
        self.seeds_itself = True  # if not, its block was seeded, and it draws what comes next

    def forward(self, x: Tensor, seed: int | None) -> Tensor:
        probability = self.prepare(x.device, seed)
        return F.dropout(x, probability) if probability else x

    def prepare(self, device: torch.device, seed: int | None) -> float:
        """Seed the device for this mask and return its probability. No seed means no dropout."""
        if not self.probability or seed is None:
            return 0.0
        if self.seeds_itself:
            self.reseed(device, seed)
        return self.probability

    @uncompiled
    def reseed(self, device: torch.device, seed: SupportsInt) -> None:
        default_generator(device).manual_seed(int(seed) ^ zlib.crc32(self.place.encode()))


class Branch(nn.Module):
    """A module whose output goes into the residual stream."""

    headroom = 1  # how many times smaller than its true values the stream is kept

    def shrunk(self, x: Tensor) -> Tensor:
        return x if self.headroom == 1 else x / self.headroom


class MLP(Branch):
    def __init__(self, spec: MLPSpec, layer: int) -> None:
        super().__init__()
        self.gated, self.activation = spec.gated, _ACTIVATIONS[spec.activation]
        self.up, self.down = map(Linear.of, spec.projections.values())
        place = f"units {layer}"
        self.dropout = Dropout(spec.dropout, place, per_head=True) if spec.dropout else None

    def forward(self, x: Tensor, seed: int | None, recompute: Recompute | None = None) -> Tensor:
        if self.gated:
            value, gate = self.up(x, recompute).unflatten(-1, (-1, 2)).unbind(-1)
            units = self.shrunk(value) * self.activation(gate.contiguous())
        else:
            units = self.shrunk(self.activation(self.up(x, recompute)))
        return self.down(units if self.dropout is None else self.dropout(units, seed))


class SwiGLU(MLP):
    def forward(self, x: Tensor, seed: int | None, recompute: Recompute | None = None) -> Tensor:
        both = self.up(x, recompute)
        return self.down(swiglu(both), Recompute(swiglu, (both,)))


def make_mlp(spec: MLPSpec, layer: int) -> MLP:
    return (SwiGLU if isinstance(spec, SwiGLUSpec) else MLP)(spec, layer)


class Cache(Protocol):
    """The KV cache, during generation. The tokens of all sequences are fed as one row."""

    @property
    def positions(self) -> Tensor:
        """Of the tokens now being fed: [1, tokens]."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None = None,
        headroom: int = 1,
        upcast: bool = False,
    ) -> Tensor:
        """Store `key` and `value`, and attend. All are [1, heads, tokens, head size]."""


class PairCache(Protocol):
    """The same for a decoder that also reads a source, and has a bias instead of a scale."""

    source_mask: Tensor | None  # [sources, length] of those now being fed: false on padding
    longest: int  # no key is this far from its query

    def attend_to_target(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, by_distance: Tensor
    ) -> Tensor:
        """As `Cache.attend`. The bias is [heads, longest], by how far back a key is."""

    def store_source(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Of the sources now being fed, in one row."""

    def attend_to_source(self, layer: int, query: Tensor) -> Tensor: ...


class Stage(nn.Module):
    """A run of a model's layers: the whole model, or one stage of a pipeline.

    Called with token ids (the first stage) or the stage before's output, and the keywords
    `labels`, `loss_scale`, `seed`, `cache` and those of the family's `Example`. The last stage
    returns `loss_scale` times the summed loss or, without labels, the hidden states that `logits`
    takes.
    """

    blocks: nn.ModuleDict
    head: Embedding  # of the last stage, unless the output layer is tied

    def __init__(self, spec: ModelSpec, layers: range, head: bool = True) -> None:
        super().__init__()
        self.is_first = layers.start == 0
        self.is_last = head and layers.stop == spec.stacks[-1].layers.stop
        self.tied_head = spec.head.table.tied
        if self.is_first or (self.is_last and self.tied_head):
            self.tokens = Embedding.of(spec.embedding.tokens)

    @property
    def output(self) -> Embedding:
        """The last stage's output layer."""
        return self.tokens if self.tied_head else self.head

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output.logits(hidden)

    def side_of(self, path: str) -> Side | None:
        """Of the module at `path`. None in a model without an encoder."""
        return None

    def make_headroom(self, dtype: torch.dtype) -> None:
        """Before generating in `dtype`: keep the activations within its range."""
