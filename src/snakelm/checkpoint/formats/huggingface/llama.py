"""Llama's family in transformers: `llama`, `mistral`, `qwen2` and `qwen3`."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snakelm.checkpoint.formats.huggingface.family import HEAD, Family, Module, Require, Setting
from snakelm.config.rope import KEYS_OF
from snakelm.core.console import warn
from snakelm.models.llama import LlamaConfig
from snakelm.tokenizers.classes import QWEN_WORDS
from snakelm.tokenizers.files import JSON_FILE, PLAIN_CLASS, read_optional
from snakelm.tokenizers.tokenizer import AnyTokenizer

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_SWITCHES = ("qkv_bias", "out_bias", "mlp_bias", "qk_norm")


@dataclass(frozen=True)
class Llama(Family[LlamaConfig]):
    always: dict[str, bool] = field(default_factory=dict)  # switches for which it has no key
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the module of each segment
    default_theta: float = 10000.0

    def is_for(self, config: LlamaConfig) -> bool:
        return super().is_for(config) and not config.experts

    def can_hold(self, config: LlamaConfig) -> bool:
        return self.has_its_switches(config) and not config.sliding_window

    def options_of(self, config: LlamaConfig) -> str:
        options = (*_SWITCHES, "sliding_window", "full_attention_layers")
        return " with ".join(key for key in options if getattr(config, key))

    def loads_everywhere(self, config: LlamaConfig) -> bool:
        return self.model_type != "llama" or config.hidden_size % config.heads == 0  # version 5

    def has_its_switches(self, config: LlamaConfig) -> bool:
        """Two that share one of their keys must agree."""
        written = {setting.key: getattr(config, name) for name, setting in self.settings.items()}
        read = {name: written[setting.key] for name, setting in self.settings.items()} | self.always
        return all(getattr(config, name) == read.get(name, False) for name in _SWITCHES)

    def copies_in(self, config: LlamaConfig) -> dict[str, str]:
        return self.copies if config.tied_head else {}

    def tensors_of(self, weight: str, config: LlamaConfig) -> list[Module]:
        name, _ = self.place_of(weight)
        start, _, kind = name.rpartition(".")
        start, _, last = start.rpartition(".")
        apart = enumerate(self.fused.get(last, ()))
        return [Module(f"{start}.{own}.{kind}", segments=(n,)) for n, own in apart] or [
            Module(name)
        ]

    def read_settings(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        require("is_causal", theirs.get("is_causal", True), [True])
        context = theirs.get("max_position_embeddings", self.settings["seq_length"].default)
        return self.always | _read_rope(theirs, context, self.default_theta, require)

    def window_on_all_layers(
        self, window: Any, theirs: dict[str, Any], require: Require
    ) -> dict[str, Any]:
        for kind in self.layer_types(theirs):
            require("an entry of layer_types", kind, [_SLIDING if window else _FULL])
        return {"sliding_window": window}

    def write_settings(self, config: LlamaConfig) -> dict[str, Any]:
        """Version 4 reads only the first two keys, and version 5 writes only the last."""
        scaling = None
        if own := config.rope_scaling:
            keys = own.model_dump(include={"factor", *KEYS_OF[own.type]}, exclude_none=True)
            if keys.get("truncate"):  # the default, which early readers do not know
                del keys["truncate"]
            scaling = {"rope_type": own.type} | {_their_key(key): v for key, v in keys.items()}
        theta = {"rope_theta": config.rope_theta}
        parameters = (scaling or {"rope_type": "default"}) | theta
        return theta | {"rope_scaling": scaling, "rope_parameters": parameters}


class _Mistral(Llama):
    def can_hold(self, config: LlamaConfig) -> bool:
        return self.has_its_switches(config) and not config.full_attention_layers

    def read_window(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        return self.window_on_all_layers(theirs.get("sliding_window", 4096), theirs, require)

    def write_settings(self, config: LlamaConfig) -> dict[str, Any]:
        return super().write_settings(config) | {"sliding_window": config.sliding_window}


class _Qwen(Llama):
    def can_hold(self, config: LlamaConfig) -> bool:
        return self.has_its_switches(config)

    def read_window(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
        full, layers = theirs.get("max_window_layers", 28), theirs.get("num_hidden_layers", 32)
        if kinds := self.layer_types(theirs):
            full = next((n for n, kind in enumerate(kinds) if kind != _FULL), len(kinds))
            for number, kind in enumerate(kinds[full:], full):
                require(f"layer_types[{number}]", kind, [_SLIDING if window else _FULL])
        if window is None or (isinstance(full, int) and isinstance(layers, int) and full >= layers):
            return {}
        return {"sliding_window": window, "full_attention_layers": full}

    def write_settings(self, config: LlamaConfig) -> dict[str, Any]:
        full = config.full_attention_layers if config.sliding_window else config.layers
        return super().write_settings(config) | {
            "use_sliding_window": config.sliding_window is not None,
            "sliding_window": config.sliding_window,
            "max_window_layers": full,
            "layer_types": [_FULL if n < full else _SLIDING for n in range(config.layers)],
        }

    def save_tokenizer(self, tokenizer: AnyTokenizer, config: LlamaConfig, folder: Path) -> None:
        tokenizer.save(folder)
        splitting = str(read_optional(folder / JSON_FILE).get("pre_tokenizer"))
        if self.model_type == "qwen2" and repr(QWEN_WORDS) not in splitting:
            warn(
                "the AutoTokenizer of transformers 5 splits text by Qwen's rules for every qwen2 "
                f"model, and this one has others. Load its tokenizer with {PLAIN_CLASS}."
            )


def _read_rope(
    theirs: dict[str, Any], context: Any, theta: float, require: Require
) -> dict[str, Any]:
    """Where a file has both spellings, `rope_scaling` wins, as in transformers 5."""
    name = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    rope: Any = theirs.get(name) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        require(name, rope, [None])
    outside = {key: theirs[key] for key in ("rope_theta", "partial_rotary_factor") if key in theirs}
    rope = {"rope_theta": theta} | outside | rope
    if isinstance(newer := theirs.get("rope_parameters"), dict) and "rope_theta" in newer:
        # Someone who adds `rope_scaling` to version 5's file loses its base without a word.
        require(f"beside {name}, rope_theta", rope["rope_theta"], [newer["rope_theta"]])
    require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, [1])
    kind = rope.get("rope_type", rope.get("type", "default"))
    require(f"{name}.rope_type", kind, ["default", *KEYS_OF])
    if kind == "default":
        return {"rope_theta": rope["rope_theta"]}
    rope[_ORIGINAL] = theirs.get(_ORIGINAL, rope.get(_ORIGINAL, context))
    scaling = {key: rope.get(_their_key(key)) for key in ("factor", *KEYS_OF[kind])}
    if kind == "yarn" and scaling["attention_factor"] is None:
        scaling["attention_factor"] = _deepseeks_attention_factor(rope)
    scaling = {key: value for key, value in scaling.items() if value is not None}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": kind} | scaling}


def _deepseeks_attention_factor(rope: dict[str, Any]) -> float | None:
    factor, *scales = given = [rope.get(key, 0) for key in ("factor", "mscale", "mscale_all_dim")]
    if not all(isinstance(value, int | float) and value > 0 for value in given):
        return None
    above, below = (1 + 0.1 * scale * math.log(factor) for scale in scales)
    return float(above / below)


def _their_key(key: str) -> str:
    return _ORIGINAL if key == "original_positions" else key


def settings_of(*biases: str, **defaults: float) -> dict[str, Setting]:
    """`biases` are the switches that the type has a key for. `defaults` take Llama's place."""
    settings = {
        "layers": Setting("num_hidden_layers", 32),
        "hidden_size": Setting("hidden_size", 4096),
        "heads": Setting("num_attention_heads", 32),
        "kv_heads": Setting("num_key_value_heads", None),
        "head_dim": Setting("head_dim", None),
        "ffn_size": Setting("intermediate_size", 11008),
        "seq_length": Setting("max_position_embeddings", 2048),
        "vocab_size": Setting("vocab_size", 32000),
        "activation": Setting("hidden_act", "silu", {"silu": "silu", "swish": "silu"}),
        "norm_epsilon": Setting("rms_norm_eps", 1e-6),
        "tied_head": Setting("tie_word_embeddings", False),
        "attention_dropout": Setting("attention_dropout", None),
        "init_std": Setting("initializer_range", 0.02),
    }
    settings |= {name: replace(settings[name], default=value) for name, value in defaults.items()}
    keys = {"qkv_bias": "attention_bias", "out_bias": "attention_bias", "mlp_bias": "mlp_bias"}
    return settings | {name: Setting(keys[name], False) for name in biases}


SHARED: dict[str, Any] = {
    "family": "llama",
    "prefix": "model.",
    "fixed": {},
    "modules": {
        "tokens": Module("embed_tokens"),
        "blocks.{}.attention_norm": Module("layers.{}.input_layernorm"),
        "blocks.{}.attention.qkv": Module("layers.{}.self_attn.qkv"),
        "blocks.{}.attention.query_norm": Module("layers.{}.self_attn.q_norm"),
        "blocks.{}.attention.key_norm": Module("layers.{}.self_attn.k_norm"),
        "blocks.{}.attention.out": Module("layers.{}.self_attn.o_proj"),
        "blocks.{}.mlp_norm": Module("layers.{}.post_attention_layernorm"),
        "blocks.{}.mlp.up": Module("layers.{}.mlp.up"),
        "blocks.{}.mlp.down": Module("layers.{}.mlp.down_proj"),
        "final_norm": Module("norm"),
        "head": Module("lm_head"),
    },
    "copies": {HEAD: "embed_tokens.weight"},
    "buffers": ("rotary_emb.inv_freq",),
    "unset": ("is_encoder_decoder", "rope_interleaved"),
    "fused": {"qkv": ("q_proj", "k_proj", "v_proj"), "up": ("up_proj", "gate_proj")},
}
_MISTRAL = {"kv_heads": 8, "ffn_size": 14336, "seq_length": 131072}
_QWEN = {"kv_heads": 32, "ffn_size": 22016, "seq_length": 32768, "vocab_size": 151936}

# A model that was trained here is exported as the first that can hold it.
LLAMAS = (
    Llama("llama", "LlamaForCausalLM", settings_of("qkv_bias", "out_bias", "mlp_bias"), **SHARED),
    _Mistral("mistral", "MistralForCausalLM", settings_of(**_MISTRAL), **SHARED),
    _Qwen("qwen2", "Qwen2ForCausalLM", settings_of(**_QWEN), always={"qkv_bias": True}, **SHARED),
    _Qwen(
        "qwen3",
        "Qwen3ForCausalLM",
        settings_of("qkv_bias", "out_bias", **_QWEN, head_dim=128),
        always={"qk_norm": True},
        **SHARED,
    ),
)
