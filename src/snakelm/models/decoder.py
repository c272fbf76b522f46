"""The decoder that families share, built from a spec."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from snakelm.kernels.attention import ATTENTION, Attention, AttentionKind
from snakelm.kernels.mask import AttentionMask
from snakelm.kernels.matmul import Recompute
from snakelm.models.expert_parts import ExpertsSpec
from snakelm.models.experts import Balance, MixtureOfExperts
from snakelm.models.layers import (
    Cache,
    Dropout,
    Embedding,
    FusedRMSNorm,
    Linear,
    Stage,
    make_mlp,
    make_norm,
    normalise,
)
from snakelm.models.parts import AttentionSpec
from snakelm.models.rotary import RotaryEmbedding
from snakelm.models.spec import LayerSpec, ModelSpec


class AttentionInputs(NamedTuple):
    """What a pass gives the attention of every layer."""

    rotary: RotaryEmbedding | None
    mask: AttentionMask  # without a layer's own window. A cache has its own


class SelfAttention(nn.Module):
    def __init__(self, spec: AttentionSpec, layer: int, attend: Attention) -> None:
        super().__init__()
        self.spec, self.layer, self.attend = spec, layer, attend
        self.head_size, self.group_size = spec.config.head_size, spec.group_size
        # A Python int would make each layer a case of its own for the compiler.
        self.headroom = cast(int, np.int64(layer + 1)) if spec.fp32_scores else 1
        self.qkv, self.out = map(Linear.of, spec.projections.values())
        if spec.qk_norm:
            self.query_norm = FusedRMSNorm(self.head_size, spec.config.norm_epsilon)
            self.key_norm = FusedRMSNorm(self.head_size, spec.config.norm_epsilon)
        probability = spec.config.dropout_at("attention")
        self.dropout = Dropout(probability, f"scores {layer}", per_head=True)

    def _heads(
        self, projected: Tensor, rotary: RotaryEmbedding | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as [batch, heads, length, head size], stored by token."""
        groups = projected.unflatten(-1, (-1, self.group_size + 2, self.head_size))
        query, key, value = groups.split([self.group_size, 1, 1], 3)
        if self.spec.qk_norm:
            query, key = self.query_norm(query.contiguous()), self.key_norm(key.contiguous())
        if rotary is not None:
            query, key = rotary.rotate(query), rotary.rotate(key)
            if value.requires_grad:  # as a view, it would keep the unrotated queries and keys
                value = value.contiguous()
        query, key, value = (each.flatten(2, 3).transpose(1, 2) for each in (query, key, value))
        return query, key, value

    def forward(
        self,
        x: Tensor,
        shared: AttentionInputs,
        seed: int | None,
        cache: Cache | None,
        recompute: Recompute | None = None,
    ) -> Tensor:
        query, key, value = self._heads(self.qkv(x, recompute), shared.rotary)
        window, upcast = self.spec.window, self.spec.upcast
        if cache is None:
            dropout = self.dropout.prepare(x.device, seed)
            mask = shared.mask._replace(window=window)
            heads = self.attend(query, key, value, dropout, mask, self.headroom, upcast)
        else:
            heads = cache.attend(self.layer, query, key, value, window, int(self.headroom), upcast)
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, spec: LayerSpec, layer: int, attend: Attention) -> None:
        super().__init__()
        self.alpha = spec.deepnorm_alpha
        self.attention_norm = make_norm(spec.norm)
        self.attention = SelfAttention(spec.attention, layer, attend)
        self.attention_dropout = Dropout(spec.dropout, f"attention {layer}")
        self.mlp_norm = make_norm(spec.norm)
        mlp = spec.mlp
        self.mlp = (
            MixtureOfExperts(mlp, layer) if isinstance(mlp, ExpertsSpec) else make_mlp(mlp, layer)
        )
        self.has_experts = isinstance(mlp, ExpertsSpec)
        self.mlp_dropout = Dropout(spec.dropout, f"mlp {layer}")

    def forward(
        self,
        x: Tensor,
        shared: AttentionInputs,
        seed: int | None,
        cache: Cache | None,
        balance: Balance | None = None,
    ) -> Tensor:
        normal, recompute = normalise(self.attention_norm, x)
        x = x if self.alpha is None else self.alpha * normal
        x = x + self.attention_dropout(self.attention(normal, shared, seed, cache, recompute), seed)
        normal, recompute = normalise(self.mlp_norm, x)
        x = x if self.alpha is None else self.alpha * normal
        arguments = (recompute, balance) if self.has_experts else (seed, recompute)
        return x + self.mlp_dropout(self.mlp(normal, *arguments), seed)


class Decoder(Stage):
    def __init__(
        self, spec: ModelSpec, layers: range, attention: AttentionKind, head: bool = True
    ) -> None:
        super().__init__(spec, layers, head)
        self.head_size = spec.attention.config.head_size
        self.rotary_base = spec.attention.rotary_base
        self.rotary_scaling = spec.attention.rotary_scaling
        if self.is_first:
            learned = spec.embedding.positions
            self.positions = Embedding.of(learned) if learned else None
            self.dropout = Dropout(spec.embedding.dropout, "embedding")
        self.blocks = nn.ModuleDict(
            {
                str(layer): Block(stack.layer, layer, ATTENTION[attention])
                for stack in spec.stacks_in(layers)
                for layer in stack.layers
            }
        )
        if self.is_last:
            self.final_norm = make_norm(spec.head.final_norm.norm)
        if self.is_last and not self.tied_head:
            self.head = Embedding.of(spec.head.table)

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,  # [batch, length]. With a cache, these two are its own
        context: Tensor | np.ndarray | None = None,
        starts: Tensor | None = None,  # [batch, length]: see `AttentionMask`
        labels: Tensor | None = None,
        loss_scale: float = 1.0,
        seed: int | None = None,
        cache: Cache | None = None,
        balance: Balance | None = None,
    ) -> Tensor:
        positions, rotary = cache.positions if cache else positions, None
        if positions is None and self.is_first:
            positions = torch.arange(x.size(1), device=x.device)[None]
        if self.rotary_base is not None:
            assert positions is not None
            rotary = RotaryEmbedding.at(
                positions, self.head_size, self.rotary_base, self.rotary_scaling
            )
        context = None if context is None else torch.as_tensor(context)
        shared = AttentionInputs(rotary, AttentionMask(True, context, starts=starts))
        if self.is_first:
            x = self.tokens(x)
            x = self.dropout(x if self.positions is None else x + self.positions(positions), seed)
        if balance is not None:
            balance.begin(labels, loss_scale)
        for block in self.blocks.values():
            x = block(x, shared, seed, cache, balance)
        if not self.is_last:
            return x
        x = self.final_norm(x)
        return x if labels is None else self.output.loss(x, labels, loss_scale)
