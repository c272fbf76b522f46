"""Our families as Megatron Core's GPTModel: their keys from its shapes and settings, and back."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from snakelm.checkpoint.formats.megatron.core_names import SavedWeights
from snakelm.checkpoint.formats.megatron.core_settings import Settings
from snakelm.checkpoint.formats.megatron.flags import GPT2_TOKENIZER
from snakelm.config.rope import RopeScaling
from snakelm.core.errors import UserError
from snakelm.models.gpt2 import GPT2Config
from snakelm.models.llama import LlamaConfig

# Megatron's `llama3` scaling has these built in. Only earlier releases of Bridge name them.
_LLAMA3 = {"original_positions": 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_INTERPOLATION = ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor")


class Family(ABC):
    name: ClassVar[str]
    # The keys that no shape tells, each with a hint for a user who has to.
    untold: ClassVar[dict[str, str]]

    @abstractmethod
    def read_shapes(self, weights: SavedWeights, heads: int) -> dict[str, Any]:
        """Keys of its config class, besides those of every family."""

    @abstractmethod
    def read_settings(self, settings: Settings, layers: int) -> dict[str, Any]:
        """The same. A setting that is left out has Megatron's default."""

    @abstractmethod
    def flags(self, config: Any) -> dict[str, Any]:
        """For `args`, besides those of every family."""

    def lacks(self, config: Any) -> str | None:
        """What of this model Megatron's flags cannot express, if anything."""
        return None


class GPT2(Family):
    name = "gpt2"
    untold = {
        "heads": "num_attention_heads",
        "activation": "gelu, or gelu_tanh if bias_activation_fusion was on",
        "norm_epsilon": "layernorm_epsilon, by default 1e-5",
    }
    _FIXED = {
        "position_embedding_type": "learned_absolute",
        "normalization": "LayerNorm",
        "add_bias_linear": True,
        "swiglu": False,
        "qk_layernorm": False,
        "untie_embeddings_and_output_weights": False,
    }
    _APPROXIMATE = ("fast_gelu", "openai_gelu")

    def read_shapes(self, weights: SavedWeights, heads: int) -> dict[str, Any]:
        return {"seq_length": weights.matrix("positions")[0]}

    def read_settings(self, settings: Settings, layers: int) -> dict[str, Any]:
        others = {"gated_linear_unit": False, "share_embeddings_and_output_weights": True}
        for key, value in (self._FIXED | others).items():
            settings.require(key, value, of="learned positions")
        settings.require("activation_func", "gelu", *self._APPROXIMATE, of="learned positions")
        if settings.get("window_size"):
            settings.refuse("window_size", "has no window for learned positions")
        if settings.get("group_query_attention", default=True):
            settings.require("num_query_groups", settings.get("num_attention_heads"), of="GPT-2")
        # The fused kernels approximate. Unlike the legacy model, Core ignores --openai-gelu.
        approximate = (
            settings.get("bias_gelu_fusion", "bias_activation_fusion", default=True)
            or settings.get("use_te_activation_func")
            or settings.get("activation_func") in self._APPROXIMATE
        )
        return {"activation": "gelu_tanh" if approximate else "gelu"}

    def flags(self, config: GPT2Config) -> dict[str, Any]:
        return self._FIXED | {
            "add_qkv_bias": True,
            "group_query_attention": False,
            "bias_gelu_fusion": config.activation == "gelu_tanh",
            "tokenizer_type": GPT2_TOKENIZER,
        }


class Llama(Family):
    name = "llama"
    untold = {
        "heads": "num_attention_heads",
        "rope_theta": "rotary_base, by default 10000. Add rope_scaling and sliding_window, if used",
        "norm_epsilon": "layernorm_epsilon, by default 1e-5",
        "seq_length": "max_sequence_length",
    }
    _FIXED = {
        "normalization": "RMSNorm",
        "swiglu": True,
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
    }

    def read_shapes(self, weights: SavedWeights, heads: int) -> dict[str, Any]:
        queries = weights.matrix("attention.out")[1]
        keys = (weights.matrix("attention.qkv")[0] - queries) // 2
        if queries % heads or keys * heads % queries:
            raise UserError(
                f"{weights.folder} has queries of width {queries} and keys of width {keys}, so it "
                f"cannot have {heads} heads. Check that number."
            )
        return {
            "head_dim": queries // heads,
            "kv_heads": keys * heads // queries,
            "qkv_bias": weights.has("attention.qkv", "bias"),
            "out_bias": weights.has("attention.out", "bias"),
            "mlp_bias": weights.has("mlp.down", "bias"),
            "qk_norm": weights.has("attention.query_norm"),
            "tied_head": not weights.has("head"),
        }

    def read_settings(self, settings: Settings, layers: int) -> dict[str, Any]:
        if not settings.get("use_rotary_position_embeddings"):
            settings.require("position_embedding_type", "rope", "yarn", of="Llama's kind")
        # In `args`, --swiglu overrides the last two.
        gated = {"gated_linear_unit": True, "activation_func": "silu"}
        for key, value in (self._FIXED | ({} if settings.get("swiglu") else gated)).items():
            settings.require(key, value, of="rotary positions")
        values = {
            "rope_theta": float(settings.number("rotary_base", default=10000)),
            "rope_scaling": _read_scaling(settings),
            **_read_window(settings, layers),
        }
        if (untied := settings.get("untie_embeddings_and_output_weights")) is not None:
            values["tied_head"] = not untied
        if head_dim := settings.get("kv_channels"):
            values["head_dim"] = head_dim
        return values

    def flags(self, config: LlamaConfig) -> dict[str, Any]:
        window, full = config.sliding_window, config.full_attention_layers
        pattern = [0] * full + [1] * (config.layers - full)
        return self._FIXED | {
            "position_embedding_type": "rope",
            "rotary_base": int(theta) if (theta := config.rope_theta).is_integer() else theta,
            **_scaling_flags(config.rope_scaling),
            "group_query_attention": config.kv_heads < config.heads,
            "num_query_groups": config.kv_heads,
            "add_bias_linear": config.mlp_bias,
            "add_qkv_bias": config.qkv_bias,
            "qk_layernorm": config.qk_norm,
            "window_size": (window - 1, 0) if window else None,
            "window_attn_skip_freq": pattern if full else None,
            "untie_embeddings_and_output_weights": not config.tied_head,
            "tokenizer_type": "HuggingFaceTokenizer",
        }

    def lacks(self, config: LlamaConfig) -> str | None:
        if config.experts:
            return "experts"
        if config.out_bias != config.mlp_bias or config.out_bias > config.qkv_bias:
            return "out_bias or mlp_bias, unless with each other and qkv_bias"
        if (scaling := config.rope_scaling) and scaling.factor == 1 != scaling.amplitude:
            return "rope_scaling.attention_factor at a factor of 1"
        if scaling and scaling.type == "llama3":
            others = (f"{k} other than {v}" for k, v in _LLAMA3.items() if getattr(scaling, k) != v)
            return next((f"rope_scaling.{other}" for other in others), None)
        return None


FAMILIES: dict[str, Family] = {family.name: family for family in (GPT2(), Llama())}


def family_with(weights: SavedWeights) -> Family:
    if not weights.has("positions"):
        return FAMILIES["llama"]
    if weights.has("head"):
        raise UserError(
            f"{weights.folder} has learned positions and an output_layer.weight of its own, and "
            "snakelm's GPT-2 has only tied embeddings. Use another model."
        )
    return FAMILIES["gpt2"]


def _read_window(settings: Settings, layers: int) -> dict[str, Any]:
    """Their window counts the tokens before a query, and those after it."""
    match settings.get("window_size", default=(-1, 0)):
        case (int(before), 0):
            skips = settings.get("window_attn_skip_freq", default=layers + 1)
        case _:
            settings.refuse("window_size", "implements only windows that end at the query")
    if isinstance(skips, int) and skips > 0:
        skips = [number % skips for number in range(1, layers + 1)]
    sliding = [bool(each) for each in skips] if isinstance(skips, list) else []
    if before < 0 or sliding == [False] * layers:
        return {"sliding_window": None, "full_attention_layers": 0}
    if len(sliding) != layers or sliding != sorted(sliding):
        settings.refuse("window_attn_skip_freq", "has full attention only in the first layers")
    return {"sliding_window": before + 1, "full_attention_layers": sliding.count(False)}


def _read_scaling(settings: Settings) -> dict[str, Any] | None:
    if settings.get("position_embedding_type") == "yarn":
        return _read_yarn(settings)
    linear = settings.number(*_INTERPOLATION, default=1)
    if not (settings.get("use_rope_scaling", "rope_scaling") or settings.get("scale_factor")):
        return None if linear == 1 else {"type": "linear", "factor": linear}
    for key in _INTERPOLATION:
        settings.require(key, 1, of="Llama 3's scaling")
    # Providers that have `scale_factor` apply it whatever the other two say.
    factor = settings.number("scale_factor", "rope_scaling_factor", default=8.0)
    named = {key: settings.get(key, default=value) for key, value in _LLAMA3.items()}
    named["original_positions"] = settings.get("old_context_len", default=8192)
    return {"type": "llama3", "factor": factor, **named}


def _read_yarn(settings: Settings) -> dict[str, Any]:
    factor = settings.number("yarn_rotary_scaling_factor", "rotary_scaling_factor", default=1.0)
    above = settings.number("yarn_mscale", "mscale", default=1.0)
    below = settings.number("yarn_mscale_all_dim", "mscale_all_dim", default=0.0)
    # GPTModel's own two count only together, while Megatron-LM's flags each have a default.
    is_halved = ("yarn_mscale" in settings.values) != ("yarn_mscale_all_dim" in settings.values)
    slope = 0.1 * math.log(max(factor, 1))
    is_usual = is_halved or (above, below) == (1, 0)
    return {
        "type": "yarn",
        "factor": factor,
        "original_positions": settings.get("yarn_original_max_position_embeddings", default=4096),
        "beta_fast": settings.get("yarn_beta_fast", default=32.0),
        "beta_slow": settings.get("yarn_beta_slow", default=1.0),
        "truncate": settings.get("yarn_correction_range_round_to_int", default=True),
        "attention_factor": None if is_usual else (1 + slope * above) / (1 + slope * below),
    }


def _scaling_flags(scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {}
    if scaling.type == "linear":
        return {_INTERPOLATION[0]: scaling.factor}
    if scaling.type == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": scaling.factor}
    slope, given = 0.1 * math.log(scaling.factor), scaling.attention_factor
    return {
        "position_embedding_type": "yarn",
        "rotary_scaling_factor": scaling.factor,
        "yarn_original_max_position_embeddings": scaling.original_positions,
        "yarn_beta_fast": scaling.beta_fast,
        "yarn_beta_slow": scaling.beta_slow,
        "yarn_correction_range_round_to_int": scaling.truncate,
        "mscale": (given - 1) / slope if given and slope else 1.0,
        "mscale_all_dim": 0.0,
    }
