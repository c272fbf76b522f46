"""The bytes that a model's operations take on one rank. A family lists its layers' from these."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from snakelm.config import ModelConfig

if TYPE_CHECKING:
    from snakelm.kernels.attention import AttentionKind

# As in kernels/, which imports torch.
_QUERY_TILE = 256
_CPU_LOSS_CHUNK, _LOSS_CHUNK = 512, 4096


class Operation(NamedTuple):
    """`forward` and `backward` are what is alive while it runs, besides the residual stream."""

    kept: int  # for the backward pass
    forward: int = 0
    backward: int = 0
    weights: int = 0  # how many get their gradient here


@dataclass(frozen=True)
class Footprint:
    """Of one micro-batch. A `length` is in tokens, and a `width` is that of the whole model."""

    config: ModelConfig
    samples: int
    itemsize: int  # of the working precision
    tensor: int
    sequence: bool
    attention: "AttentionKind"
    on_cpu: bool

    def whole(self, length: int) -> int:
        return self.samples * length * self.config.hidden_size * self.itemsize

    def stream(self, length: int) -> int:
        """This rank's part of the residual stream."""
        return self.whole(length) // (self.tensor if self.sequence else 1)

    def split(self, length: int, width: int) -> int:
        return self.samples * length * width // self.tensor * self.itemsize

    def heads(self, length: int) -> int:
        """The queries, or the keys, or the values."""
        return self.split(length, self.config.heads * self.config.head_size)

    def scores(self, queries: int, keys: int) -> int:
        """How many there are."""
        return self.samples * self.config.heads // self.tensor * queries * keys

    def layer_norm(self, length: int) -> Operation:
        stream = self.stream(length)
        return Operation(stream + 8 * self.samples * length, stream, 2 * stream)

    def rms_norm(self, length: int) -> Operation:
        if not self.on_cpu:
            return self.layer_norm(length)
        wide = self.stream(length) * 4 // self.itemsize  # a CPU takes several steps, in fp32
        return Operation(2 * wide, 2 * wide, 3 * wide)

    def dropout(self, size: int, probability: float) -> Operation:
        """A CPU's mask holds numbers, and an accelerator's a byte for each."""
        if not probability:
            return Operation(0)
        return Operation(size if self.on_cpu else size // self.itemsize, 2 * size, size)

    def widening(self, length: int, width: int, keeps_input: bool = True) -> Operation:
        """A projection out of the stream, which every rank needs whole."""
        whole, own = self.whole(length), self.split(length, width)
        summed = self.stream(length) * (self.tensor > 1)
        weights = self.config.hidden_size * width // self.tensor
        return Operation(whole * keeps_input, whole + own, whole + max(own, summed), weights)

    def narrowing(self, length: int, width: int, keeps_input: bool = True) -> Operation:
        """A projection back into the stream."""
        whole, own = self.whole(length), self.split(length, width)
        weights = self.config.hidden_size * width // self.tensor
        gathered = whole * (self.sequence and self.tensor > 1)
        return Operation(own * keeps_input, own + 2 * whole, own + gathered, weights)

    def mlp(self, length: int, gated: bool, unit_dropout: float = 0.0) -> list[Operation]:
        config = self.config
        units, is_relu = self.split(length, config.ffn_size), config.activation == "relu"
        whole = self.whole(length)
        if gated:  # both halves, the gate's dense copy, and its activation
            activation = Operation((3 if is_relu else 4) * units, whole + 4 * units, 3 * units)
        else:
            activation = Operation(units, whole + 2 * units, 2 * units)
        is_kept_already = is_relu and not gated and not unit_dropout  # ReLU keeps its output
        return [
            self.widening(length, config.ffn_size * (1 + gated)),
            activation,
            self.dropout(units, unit_dropout),
            self.narrowing(length, config.ffn_size, not is_kept_already),
            self.dropout(self.stream(length), config.dropout_at("residual")),
        ]

    def causal_attention(self, length: int, has_context: bool, rotary: bool) -> list[Operation]:
        """With its projections. Rotated queries and keys are copies."""
        config, heads = self.config, self.heads(length)
        rotated, inputs = 2 * heads * rotary, self.whole(length) + (3 + 2 * rotary) * heads
        masks = self.samples if has_context else 1
        if self.attention == "fused" and not self._falls_back():
            mask = masks * length**2 * self.itemsize * has_context
            kept = 4 * heads + rotated + mask + 4 * self.scores(length, 1)
            core, is_copied = Operation(kept, inputs + heads + mask, 6 * heads), rotary
        elif self.attention == "fused":
            core, is_copied = self._unfused(length, length, inputs), True
        else:
            tiles = [
                (min(_QUERY_TILE, length - start), min(start + _QUERY_TILE, length))
                for start in range(0, length, _QUERY_TILE)
            ]
            tiles = [(queries, length if has_context else keys) for queries, keys in tiles]
            pairs, largest = sum(q * k for q, k in tiles), max(q * k for q, k in tiles)
            # A product copies a tile's keys and values, unless it can take them as they lie.
            copies = sum(self.heads(keys) for _, keys in tiles)
            if self.samples == 1 or config.heads == self.tensor:
                seen = 3 * heads + rotated // 2
            else:
                seen = copies + (heads if rotary else copies)
            kept = heads + seen + masks * pairs + self._weights_kept(self.scores(pairs, 1))
            scores = self.scores(largest, 1)
            forward = inputs + 2 * heads + scores * (4 + 2 * self.itemsize - 4 * self._is_wide)
            core, is_copied = Operation(kept, forward, 3 * heads + self._backward(scores)), True
        return [
            self.widening(length, 3 * config.hidden_size),
            core,
            self.narrowing(length, config.hidden_size, is_copied),
            self.dropout(self.stream(length), config.dropout_at("residual")),
        ]

    def biased_attention(self, queries: int, source: int | None = None) -> list[Operation]:
        """T5's kind, with its projections. It reads a `source` of that length, or else itself."""
        config, keys = self.config, source or queries
        inner, is_gathered = config.heads * config.head_size, self.sequence and self.tensor > 1
        projected = self.heads(queries) + 2 * self.heads(keys)
        inputs, scores = self.whole(queries) + projected, self.scores(queries, keys)
        is_fused = self.attention == "fused" and not self._falls_back(learned_bias=not source)
        if is_fused:
            output, bias_gradient = self.heads(queries), scores * self.itemsize * (not source)
            core = Operation(projected + output, inputs + output, 2 * projected + bias_gradient)
        elif self.attention == "fused":
            core = self._unfused(queries, keys, inputs)
        else:
            forward = inputs + scores * (4 + 2 * self.itemsize - 4 * self._is_wide)
            kept = projected + self._weights_kept(scores)
            core = Operation(kept, forward, self.heads(keys) + self._backward(scores))
        return [
            self.widening(keys, 2 * inner, keeps_input=is_gathered),
            self.widening(queries, inner),
            core,
            self.narrowing(queries, inner, not is_fused),
            self.dropout(self.stream(queries), config.dropout_at("residual")),
        ]

    def loss(self, length: int, rows: int) -> Operation:
        """The fused loss makes both its gradients in the forward pass, and keeps them."""
        whole, table = self.whole(length), rows * self.config.hidden_size
        chunk = min(self.samples * length, _CPU_LOSS_CHUNK if self.on_cpu else _LOSS_CHUNK)
        forward = 2 * whole + 4 * (table + chunk * rows)
        if not self._is_wide:
            forward += self.itemsize * (table + chunk * rows)
        return Operation(whole + table * self.itemsize, forward, whole, table)

    @property
    def _is_wide(self) -> bool:
        return self.itemsize == 4

    def _falls_back(self, learned_bias: bool = False) -> bool:
        """A CPU's fused kernel has no dropout, and gives a bias no gradient."""
        return self.on_cpu and (learned_bias or self.config.dropout_at("attention") > 0)

    def _unfused(self, queries: int, keys: int, inputs: int) -> Operation:
        """What PyTorch does then: the whole square, in fp32."""
        scores = 4 * self.scores(queries, keys)
        projected = (self.heads(queries) + 2 * self.heads(keys)) * 4 // self.itemsize
        kept = projected + scores * (3 if self.config.dropout_at("attention") else 1)
        return Operation(kept, inputs + 2 * scores, self._backward(scores // 4))

    def _weights_kept(self, scores: int) -> int:
        """The softmax in fp32, and what multiplies the values if that is another tensor."""
        dropout, narrow = self.config.dropout_at("attention"), scores * self.itemsize
        is_another = dropout > 0 or not self._is_wide
        return 4 * scores + narrow * is_another + self.dropout(narrow, dropout).kept

    def _backward(self, scores: int) -> int:
        """The most that the softmax's two gradients add, while what came after it is freed."""
        return max(scores * self.itemsize, 12 * scores - self._weights_kept(scores))
