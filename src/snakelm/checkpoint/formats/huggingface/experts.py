"""Llama's family with experts in transformers: `mixtral` and `qwen3_moe`.

Released files, and those that `save_pretrained` writes, have a tensor for each matrix of each
expert. The `state_dict` of version 5 stacks them, and version 4 cannot load that.
"""

import re
from dataclasses import dataclass
from typing import Any

from snakelm.checkpoint.formats.huggingface.family import Module, Require, Setting
from snakelm.checkpoint.formats.huggingface.llama import SHARED, Llama, settings_of
from snakelm.checkpoint.parts import Array
from snakelm.config.limits import MOST_EXPERTS, MOST_LAYERS
from snakelm.models.llama import LlamaConfig

_STACKED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class _WithExperts(Llama):
    block: str = "mlp"  # the module that holds a layer's router and experts
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def is_for(self, config: LlamaConfig) -> bool:
        return config.family == self.family and config.experts > 0

    def can_hold(self, config: LlamaConfig) -> bool:
        is_beyond_both = config.shared_experts or config.full_attention_layers
        return self.has_its_switches(config) and not is_beyond_both

    def options_of(self, config: LlamaConfig) -> str:
        for key in ("shared_experts", "full_attention_layers"):
            if getattr(config, key):
                return key
        if config.qk_norm:
            return "only one of qkv_bias and out_bias"
        keys = [key for key in ("qkv_bias", "out_bias", "dense_layers") if getattr(config, key)]
        return f"{keys[0] if keys else 'normalize_top_k: false'} without qk_norm"

    def as_released(self, name: str, array: Array) -> dict[str, Array]:
        name = name.replace(".mlp.", f".{self.block}.")  # version 5 calls every type's `mlp`
        stacked = _STACKED.fullmatch(name)
        if not (stacked and len(array.shape) == 3 and array.shape[0] <= MOST_EXPERTS):
            return {name: array}
        matrices = self.matrices[2:] if stacked[2] == "down_proj" else self.matrices[:2]
        return {
            f"{stacked[1]}.{number}.{matrix}.weight": rows
            for number in range(array.shape[0])
            for matrix, rows in zip(matrices, array.at(number).chunk(len(matrices)), strict=True)
        }


class _Mixtral(_WithExperts):
    def can_hold(self, config: LlamaConfig) -> bool:
        return super().can_hold(config) and config.normalize_top_k and not config.dense_layers

    def read_window(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        return self.window_on_all_layers(theirs.get("sliding_window"), theirs, require)

    def read_settings(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        if not (count := theirs.get("num_local_experts", 8)):
            require("num_local_experts", count, "1 or more")
        return super().read_settings(theirs, require)

    def write_settings(self, config: LlamaConfig) -> dict[str, Any]:
        own = {"intermediate_size": config.expert_units, "sliding_window": config.sliding_window}
        return super().write_settings(config) | own


class _Qwen3Moe(_WithExperts):
    def read_window(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        """Unlike the other Qwens, it ignores `max_window_layers`."""
        window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
        return self.window_on_all_layers(window, theirs, require)

    def read_settings(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        ours = super().read_settings(theirs, require)
        layers = theirs.get("num_hidden_layers", self.settings["layers"].default)
        listed, step = theirs.get("mlp_only_layers") or [], theirs.get("decoder_sparse_step", 1)
        if not (isinstance(listed, list) and all(type(layer) is int for layer in listed)):
            require("mlp_only_layers", listed, "a list of layers")
        if not (type(step) is int and step > 0):
            require("decoder_sparse_step", step, "1 or more")
        if not (type(layers) is int and 0 < layers <= MOST_LAYERS):
            require("num_hidden_layers", layers, f"1 to {MOST_LAYERS}")
        dense = [layer for layer in range(layers) if layer in listed or (layer + 1) % step]
        own = {key: theirs.get(each.key, each.default) for key, each in _QWENS_EXPERTS.items()}
        if len(dense) == layers or own["experts"] == 0:  # it is a dense Qwen3 in all but name
            return ours
        return ours | own | {"dense_layers": dense}

    def write_settings(self, config: LlamaConfig) -> dict[str, Any]:
        ours = config.model_dump() | {"expert_ffn_size": config.expert_units}
        return super().write_settings(config) | {
            **{setting.key: ours[key] for key, setting in _QWENS_EXPERTS.items()},
            "mlp_only_layers": config.dense_layers,
            "decoder_sparse_step": 1,
            "use_sliding_window": config.sliding_window is not None,
            "sliding_window": config.sliding_window,
        }


def _names(block: str, gate: str, up: str, down: str, **more: Any) -> dict[str, Any]:
    modules = {
        "blocks.{}.mlp.router": Module(f"layers.{{}}.{block}.gate"),
        "blocks.{}.mlp.experts.{}.up": Module(f"layers.{{}}.{block}.experts.{{}}.up"),
        "blocks.{}.mlp.experts.{}.down": Module(f"layers.{{}}.{block}.experts.{{}}.{down}"),
    }
    return SHARED | {
        "block": block,
        "matrices": (gate, up, down),
        "modules": SHARED["modules"] | modules,
        "fused": SHARED["fused"] | {"up": (up, gate)},
        **more,
    }


_QWENS_EXPERTS = {
    "experts": Setting("num_experts", 128),  # version 4 knows no other name
    "experts_per_token": Setting("num_experts_per_tok", 8),
    "expert_ffn_size": Setting("moe_intermediate_size", 768),
    "normalize_top_k": Setting("norm_topk_prob", False),
}
_MIXTRAL = _Mixtral(
    "mixtral",
    "MixtralForCausalLM",
    settings_of(kv_heads=8, ffn_size=14336, seq_length=131072, norm_epsilon=1e-5)
    | {
        "experts": Setting("num_local_experts", 8),
        "experts_per_token": Setting("num_experts_per_tok", 2),
    },
    aliases={"num_experts": "num_local_experts"},
    default_theta=1e6,
    **_names("block_sparse_moe", "w1", "w3", "w2", fixed={"router_jitter_noise": 0.0}),
)
_QWEN3_MOE = _Qwen3Moe(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    settings_of(
        "qkv_bias",
        "out_bias",
        layers=24,
        hidden_size=2048,
        kv_heads=4,
        ffn_size=6144,
        seq_length=32768,
        vocab_size=151936,
    ),
    aliases={"num_local_experts": "num_experts"},
    always={"qk_norm": True},
    **_names("mlp", "gate_proj", "up_proj", "down_proj"),
)
WITH_EXPERTS = (_MIXTRAL, _QWEN3_MOE)
