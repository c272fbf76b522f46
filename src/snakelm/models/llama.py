"""Llama's family, with Mistral, Mixtral and Qwen: RMSNorm, RoPE, SwiGLU, GQA and experts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from snakelm.config import ModelConfig
from snakelm.config.limits import Experts, Heads, Hidden, Tokens, Width
from snakelm.config.model import Role, gated_ffn_size, size_in
from snakelm.config.rope import RopeScaling
from snakelm.models.architecture import Architecture
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.fused_parts import FusedRMSNormSpec, SwiGLUSpec
from snakelm.models.parts import AttentionSpec
from snakelm.models.spec import LayerSpec, ModelSpec

_EXPERT_KEYS = (
    "experts_per_token",
    "expert_ffn_size",
    "shared_experts",
    "dense_layers",
    "normalize_top_k",
)


class LlamaConfig(ModelConfig):
    has_start_token = True
    train_defaults: ClassVar[dict[str, Any]] = {"adam_beta2": 0.95, "weight_decay": 0.1}

    family: Literal["llama"] = "llama"
    activation: Literal["silu"] = "silu"
    """That of the SwiGLU."""
    kv_heads: Heads
    """Key and value heads, for grouped-query attention (GQA). Unset: `heads`."""
    head_dim: Hidden | None = None
    """The width of a head. Unset: `hidden_size` / `heads`."""
    rope_theta: Annotated[float, Field(gt=1), Role.POSITIONS] = 10000.0
    """The base of the rotary positions' (RoPE) frequencies."""
    rope_scaling: Annotated[RopeScaling | None, Role.POSITIONS] = None
    """For a longer context than the model was first trained with."""
    qkv_bias: bool = False
    """A bias on queries, keys and values, as in Qwen2."""
    out_bias: bool = False
    """A bias on attention's output projection."""
    mlp_bias: bool = False
    """Biases in the MLP."""
    qk_norm: bool = False
    """An RMSNorm over each head of the queries and keys, as in Qwen3."""
    sliding_window: Tokens | None = None
    """A token sees only this many, itself included, as in Mistral. Unset: all before it."""
    full_attention_layers: NonNegativeInt = 0
    """So many layers, from the first, have no sliding window."""
    experts: Experts = 0
    """A mixture of experts (MoE): so many SwiGLUs and a router take the place of each MLP."""
    experts_per_token: Annotated[Experts, Field(gt=0)] = 2
    """The k of top-k routing. No token is dropped."""
    expert_ffn_size: Width | None = None
    """The width of an expert. Unset: `ffn_size`."""
    shared_experts: Experts = 0
    """Further experts, which every token passes."""
    dense_layers: list[NonNegativeInt] = []
    """Layers, counted from 0, that keep one MLP of `ffn_size`."""
    normalize_top_k: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1, as in Mixtral."""
    tied_head: bool = False
    """Whether the token embedding is also the output layer."""
    norm_epsilon: PositiveFloat = 1e-5
    """Added to the mean square in each norm."""

    @classmethod
    def with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        hidden, heads = size_in(given, "hidden_size"), size_in(given, "heads")
        derived = {"ffn_size": gated_ffn_size(given), "kv_heads": heads}
        if hidden % heads == 0:
            derived["head_dim"] = hidden // heads
        values = derived | {k: v for k, v in given.items() if v is not None or k not in derived}
        is_default = values.get("expert_ffn_size") == values["ffn_size"]
        return values | ({"expert_ffn_size": None} if is_default else {})

    @field_validator("dense_layers")
    @classmethod
    def _in_order(cls, layers: list[int]) -> list[int]:
        return sorted(set(layers))

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.heads % self.kv_heads:
            yield f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
        if self.head_size % 2:
            yield f"rotary positions need an even head_dim, and this is {self.head_size}"
        if self.full_attention_layers and not self.sliding_window:
            yield "full_attention_layers needs a sliding_window for the other layers"
        if self.full_attention_layers >= self.layers:
            yield f"full_attention_layers must be below layers ({self.layers})"
        if self.experts:
            yield from self._problems_with_experts()
        elif idle := self.model_dump(include=set(_EXPERT_KEYS), exclude_defaults=True):
            yield f"{next(iter(idle))} is for a model with experts. Set experts too"

    def problems_from_scratch(self) -> Iterator[str]:
        if self.experts > 1 and self.experts_per_token == 1 and self.normalize_top_k:
            yield (
                "with model.experts_per_token 1, a normalised probability is always 1, so the "
                "router could not learn. Set model.normalize_top_k to false."
            )

    def _problems_with_experts(self) -> Iterator[str]:
        if self.experts_per_token > self.experts:
            yield f"experts_per_token ({self.experts_per_token}) is above experts ({self.experts})"
        if self.mlp_bias:
            yield "experts have no biases. Leave mlp_bias out"
        if self.dense_layers and self.dense_layers[-1] >= self.layers:
            yield f"dense_layers must be below layers ({self.layers}), since they count from 0"
        if len(self.dense_layers) >= self.layers:
            yield "dense_layers leaves no layer for the experts"

    @property
    def routed_experts(self) -> int:
        return self.experts

    @property
    def expert_units(self) -> int:
        return self.expert_ffn_size or self.ffn_size

    @property
    def shape(self) -> dict[str, Any]:
        """`ffn_size` is idle without a dense layer, so some formats do not record it."""
        shape = super().shape | ({"expert_ffn_size": self.expert_units} if self.experts else {})
        if self.experts and not self.dense_layers:
            del shape["ffn_size"]
        return shape

    @property
    def own_head_size(self) -> int | None:
        return self.head_dim

    @property
    def tensor_parallel_sizes(self) -> dict[str, int]:
        keys = {"kv_heads x head_dim x 2": 2 * self.kv_heads * self.head_size}
        sizes = super().tensor_parallel_sizes | keys
        if self.expert_ffn_size:
            sizes["expert_ffn_size"] = self.expert_ffn_size
            if not self.dense_layers:
                del sizes["ffn_size"]
        return sizes

    def without_sizes(self) -> dict[str, Any]:
        grouped = {"kv_heads": 2} if self.kv_heads < self.heads else {}
        window = {"sliding_window": 16} if self.sliding_window else {}
        return super().without_sizes() | grouped | window | {"rope_scaling": self.rope_scaling}

    def smallest_sizes(self, stages: int, tensor: int) -> dict[str, Any]:
        """Its ranks share KV heads if, and only if, this model's do."""
        kv_heads = math.gcd(self.kv_heads, tensor)
        least = 66 if self.qk_norm else 6  # a norm over a few numbers magnifies their rounding
        sizes = {"kv_heads": kv_heads, "head_dim": math.lcm(least, tensor // kv_heads)}
        if self.sliding_window:
            first = min(self.full_attention_layers, 1)
            sizes |= {"sliding_window": 5 * tensor, "full_attention_layers": first}
        return super().smallest_sizes(stages, tensor) | sizes

    def fewest_experts(self, ranks: int) -> dict[str, Any]:
        if not self.experts:
            return {}
        return {
            "experts": min(self.experts, max(4, 2 * ranks)),
            "experts_per_token": min(self.experts_per_token, 2),
            "expert_ffn_size": None,
            "shared_experts": min(self.shared_experts, 1),
            "dense_layers": [0] if self.dense_layers else [],
        }


class Llama(Architecture):
    config_class = LlamaConfig
    config: LlamaConfig
    export_format = "hf"

    def declare(self) -> ModelSpec:
        config = self.config
        attention = AttentionSpec(
            config,
            bias=config.qkv_bias,
            out_bias=config.out_bias,
            kv_heads=config.kv_heads,
            qk_norm=config.qk_norm,
            rotary_base=config.rope_theta,
            rotary_scaling=config.rope_scaling,
            upcast=config.qkv_bias,  # Qwen2's trained biases add thousands to every score
        )
        norm, sliding = FusedRMSNormSpec(config), replace(attention, window=config.sliding_window)
        dense = SwiGLUSpec(config, bias=config.mlp_bias)
        sparse = ExpertsSpec(
            config,
            config.experts,
            config.experts_per_token,
            config.expert_units,
            config.normalize_top_k,
            config.shared_experts,
        )

        @cache
        def layer_of(has_window: bool, has_experts: bool) -> LayerSpec:
            return LayerSpec(
                norm, sliding if has_window else attention, sparse if has_experts else dense
            )

        def kind(layer: int) -> LayerSpec:
            has_experts = config.experts > 0 and layer not in config.dense_layers
            return layer_of(layer >= config.full_attention_layers, has_experts)

        runs = groupby(range(config.layers), kind)
        return self.decoder_of({next(run): each for each, run in runs}, tied_head=config.tied_head)
