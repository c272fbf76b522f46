"""What Megatron Core's GPTModel calls our weights, and what their shapes tell of a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snakelm.checkpoint.formats.megatron_style import count_layers, refuse_experts
from snakelm.checkpoint.parts import Array, Place, Segments
from snakelm.core.errors import UserError
from snakelm.models import Architecture, Box

TOKENS = "embedding.word_embeddings.weight"
_LAYERS = "decoder.layers."
# Transformer Engine fuses a norm with the next linear layer. The local spec saves under its names.
_MODULES = {
    "tokens": "embedding.word_embeddings.",
    "positions": "embedding.position_embeddings.",
    "attention_norm": "self_attention.linear_qkv.layer_norm_",
    "attention.qkv": "self_attention.linear_qkv.",
    "attention.query_norm": "self_attention.q_layernorm.",
    "attention.key_norm": "self_attention.k_layernorm.",
    "attention.out": "self_attention.linear_proj.",
    "mlp_norm": "mlp.linear_fc1.layer_norm_",
    "mlp.up": "mlp.linear_fc1.",
    "mlp.down": "mlp.linear_fc2.",
    "final_norm": "decoder.final_layernorm.",
    "head": "output_layer.",
}
_UNFUSED = {"input_layernorm.": "attention_norm", "pre_mlp_layernorm.": "mlp_norm"}
_NO_WEIGHT = re.compile(r"(^|\.)optimizer\.|\._extra_state")
# SwiGLU's halves in their order, gates first: our segment, and the suffix if each has its own key.
_HALVES = {1: "_w", 0: "_v"}


@dataclass(frozen=True)
class Slot:
    """A box of one of their tensors that holds one of our weights, or one segment of it."""

    key: str
    shape: tuple[int, ...]  # of the tensor. Layers may be stacked on its first axis
    box: Box
    name: str
    axes: int  # of the weight
    segments: Segments | None = None

    def place_of(self, box: Box) -> Place:
        """Of a box within its own."""
        rows, *columns = box[-self.axes :]
        first, step = self.box[-self.axes].start, self.segments.group_rows if self.segments else 1
        ours = range((rows.start - first) * step, (rows.stop - first) * step)
        return Place(self.name, (ours, *columns), self.segments)


class SavedWeights:
    """The model's own among a checkpoint's tensors, by their usual keys."""

    def __init__(self, tensors: Mapping[str, Array], folder: Path) -> None:
        self.folder = folder
        own = {key: tensor for key, tensor in tensors.items() if not _NO_WEIGHT.search(key)}
        refuse_experts(own, folder)
        # A trainer may save the model as a part of its own, such as `module.`.
        prefix = next((key.removesuffix(TOKENS) for key in own if key.endswith(TOKENS)), "")
        self.tensors = {_fused_name(key.removeprefix(prefix)): each for key, each in own.items()}
        self._numbered_layers = count_layers(self.tensors)
        self._halves_apart = any(key.endswith(tuple(_HALVES.values())) for key in self.tensors)

    def has(self, module: str, kind: str = "weight") -> bool:
        key = self._first_key(module, kind)
        return key in self.tensors or key + _HALVES[0] in self.tensors

    def matrix(self, module: str) -> tuple[int, ...]:
        """The rows and columns of a module's weight."""
        tensor = self.tensors.get(key := self._first_key(module, "weight"))
        if tensor is None or len(tensor.shape) < 2 or not all(tensor.shape):
            raise UserError(
                f"{self.folder} lacks {key}. Of Megatron's models, snakelm reads a whole GPTModel "
                "of GPT-2's or Llama's kind."
            )
        return tensor.shape[-2:]

    def sizes(self) -> dict[str, Any]:
        """The keys of ModelConfig that the shapes give for any family."""
        sizes = {"hidden_size": self.matrix("tokens")[1], "ffn_size": self.matrix("mlp.down")[1]}
        stack = self.tensors[self._first_key("mlp.down", "weight")]
        return sizes | {"layers": self._numbered_layers or stack.shape[0]}

    def slots(self, architecture: Architecture) -> list[Slot]:
        rows, stacked = self.matrix("tokens")[0], not self._numbered_layers
        return list(slots_of(architecture, rows, stacked, self._halves_apart))

    def _first_key(self, module: str, kind: str) -> str:
        theirs = _MODULES[module] + kind
        if theirs.startswith(("self_attention.", "mlp.")):
            return _LAYERS + ("0." if self._numbered_layers else "") + theirs
        return theirs


def _fused_name(key: str) -> str:
    for unfused, module in _UNFUSED.items():
        key = key.replace(f".{unfused}", f".{_MODULES[module]}")
    return key


def slots_of(
    architecture: Architecture, vocabulary_rows: int, stacked: bool = True, apart: bool = False
) -> Iterator[Slot]:
    """QKV is ordered as ours is. With `apart`, SwiGLU's gates and values are two tensors."""
    for name, weight in architecture.weights.items():
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
        assert match
        layer, module, kind = match.groups()
        key, (rows, *columns), axes = _MODULES[module] + kind, weight.shape, len(weight.shape)
        rows = vocabulary_rows if weight.real_rows else rows
        stack, index = [], []
        if layer and stacked:
            stack, index = [architecture.config.layers], [range(int(layer), int(layer) + 1)]
        if layer:
            key = _LAYERS + ("" if stacked else f"{layer}.") + key
        # Each with its tensor's key and height.
        bands: list[tuple[str, int, range, Segments | None]] = [(key, rows, range(rows), None)]
        if module == "mlp.up" and weight.fused:
            units = weight.fused.groups
            bands = [
                (key + suffix, units, range(units), Segments.apart(weight, segment))
                if apart
                else (key, rows, range(n * units, (n + 1) * units), Segments.apart(weight, segment))
                for n, (segment, suffix) in enumerate(_HALVES.items())
            ]
        for key, height, band, segments in bands:
            box = (*index, band, *map(range, columns))
            yield Slot(key, (*stack, height, *columns), box, name, axes, segments)


def extra_state_keys(architecture: Architecture) -> Iterator[str]:
    """Of FP8's statistics. A model asks for those of its spec even where there are none to keep."""
    layers = architecture.config.layers
    modules = ["attention.qkv", "attention.out", "mlp.up", "mlp.down"]
    if architecture.spec.attention.qk_norm:
        modules += ["attention.query_norm", "attention.key_norm"]
    for module in (*map(_MODULES.get, modules), "self_attention.core_attention."):
        yield from (f"{_LAYERS}{module}_extra_state/shard_{n}_{layers}" for n in range(layers))
    yield f"{_MODULES['final_norm']}_extra_state/shard_0_1"
