"""Which of llama.cpp's architectures computes a model, and what it calls its weights and settings.

llama.cpp ignores a key that an architecture has no use for, so what it lacks is refused here.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from snakelm.config import ModelConfig
from snakelm.config.rope import RopeScaling
from snakelm.models.llama import LlamaConfig

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from torch import Tensor

Config = TypeVar("Config", bound=ModelConfig)

_MODULES: dict[str, tuple[str, ...]] = {
    "tokens": ("token_embd",),
    "positions": ("position_embd",),
    "attention_norm": ("attn_norm",),
    "attention.qkv": ("attn_qkv",),
    "attention.query_norm": ("attn_q_norm",),
    "attention.key_norm": ("attn_k_norm",),
    "attention.out": ("attn_output",),
    "mlp_norm": ("ffn_norm",),
    "mlp.up": ("ffn_up",),
    "mlp.down": ("ffn_down",),
    "final_norm": ("output_norm",),
    "head": ("output",),
}


class GgufArchitecture(ABC, Generic[Config]):
    name: str
    # By our module, within its layer. Several tensors each hold one segment of a fused weight.
    modules: ClassVar[dict[str, tuple[str, ...]]] = _MODULES
    interleaved: tuple[str, ...] = ()  # whose heads RoPE turns in neighbouring pairs, not halves

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def lacks(self) -> str | None:
        """What llama.cpp would compute differently, by our keys."""

    @property
    def feed_forward_length(self) -> int:
        return self.config.ffn_size

    def add_settings(self, file: "GGUFWriter") -> None:
        config = self.config
        file.add_context_length(config.context_length)
        file.add_block_count(config.layers)
        file.add_embedding_length(config.hidden_size)
        file.add_feed_forward_length(self.feed_forward_length)
        file.add_head_count(config.heads)

    def tables(self) -> dict[str, "Tensor"]:
        """Small tensors that are not weights."""
        return {}


class _GPT2(GgufArchitecture[ModelConfig]):
    name = "gpt2"

    def lacks(self) -> str | None:
        activation = self.config.activation
        return None if activation == "gelu_tanh" else f"GPT-2 with activation {activation}"

    def add_settings(self, file: "GGUFWriter") -> None:
        super().add_settings(file)
        file.add_layer_norm_eps(self.config.norm_epsilon)


class _Llama(GgufArchitecture[LlamaConfig]):
    """`llama` has every option but a QK norm, and is also Mistral's and Mixtral's."""

    modules = _MODULES | {
        "attention.qkv": ("attn_q", "attn_k", "attn_v"),
        "mlp.up": ("ffn_up", "ffn_gate"),
        "mlp.router": ("ffn_gate_inp",),
        "mlp.experts.up": ("ffn_up_exps", "ffn_gate_exps"),
        "mlp.experts.down": ("ffn_down_exps",),
    }

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        scaling = config.rope_scaling
        self._tabulated = scaling if scaling and not _has_keys(scaling) else None
        fills_width = config.heads * config.head_size == config.hidden_size
        if config.qk_norm:
            self.name = "qwen3moe" if config.experts else "qwen3"
        elif config.qkv_bias and fills_width and not (config.experts or self._beyond_qwen()):
            self.name = "qwen2"
        else:
            self.name, self.interleaved = "llama", ("attn_q", "attn_k")

    def _beyond_qwen(self) -> str | None:
        if self._tabulated:
            own = "" if self._tabulated.type == "llama3" else " and its own betas or truncate"
            return f"{self._tabulated.type} rope_scaling{own}"
        return next((key for key in ("out_bias", "mlp_bias") if getattr(self.config, key)), None)

    def lacks(self) -> str | None:
        window, context = self.config.sliding_window, self.config.context_length
        if window and window < context:
            return f"sliding_window ({window}, in a context of {context}) for this family"
        if self.config.qk_norm and (option := self._beyond_qwen()):
            return f"qk_norm with {option}"
        for key in ("shared_experts", "dense_layers"):
            if getattr(self.config, key):
                return f"{key} for this family"
        return None if self.config.normalize_top_k else "normalize_top_k: false for this family"

    @property
    def feed_forward_length(self) -> int:
        """`llama` has no other key for an expert's."""
        config = self.config
        return config.expert_units if config.experts and self.name == "llama" else config.ffn_size

    def add_settings(self, file: "GGUFWriter") -> None:
        from gguf import RopeScalingType

        super().add_settings(file)
        config = self.config
        file.add_head_count_kv(config.kv_heads)
        file.add_key_length(config.head_size)
        file.add_value_length(config.head_size)
        file.add_layer_norm_rms_eps(config.norm_epsilon)
        file.add_rope_dimension_count(config.head_size)
        file.add_rope_freq_base(config.rope_theta)
        if config.experts:
            file.add_expert_count(config.experts)
            file.add_expert_used_count(config.experts_per_token)
            file.add_expert_feed_forward_length(config.expert_units)
        if not (scaling := config.rope_scaling):
            return
        amplitude = scaling.amplitude
        if not self._tabulated:
            file.add_rope_scaling_type(RopeScalingType(scaling.type))
            file.add_rope_scaling_factor(scaling.factor)
            if scaling.original_positions:
                file.add_rope_scaling_orig_ctx_len(scaling.original_positions)
                amplitude /= 1 + 0.1 * math.log(scaling.factor)  # which its YaRN applies by itself
        if amplitude != 1:
            file.add_rope_scaling_attn_factors(amplitude)

    def tables(self) -> dict[str, "Tensor"]:
        from snakelm.models.rotary import slowdowns

        if not (scaling := self._tabulated):
            return {}
        config = self.config
        return {"rope_freqs.weight": slowdowns(config.head_size, config.rope_theta, scaling)}


def _has_keys(scaling: RopeScaling) -> bool:
    """Any other scaling is a table of how much each frequency is slowed."""
    is_usual = (scaling.beta_fast, scaling.beta_slow, scaling.truncate) == (32, 1, True)
    return scaling.type != "llama3" and is_usual


ARCHITECTURES: dict[str, type[GgufArchitecture]] = {"gpt2": _GPT2, "llama": _Llama}
