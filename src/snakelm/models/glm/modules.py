"""GLM: rotary positions, DeepNorm, GeGLU, and a context that sees itself in both directions."""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snakelm.config import ModelConfig
from snakelm.kernels.attention import Attention
from snakelm.models.architecture import Architecture
from snakelm.models.layers import Cache, Dropout, Embedding, Linear, Stage

ROTARY_BASE = 10000.0


class Places(NamedTuple):
    """Where the tokens are. Every layer uses the same."""

    cos: Tensor  # [batch, 1, length, head size / 2], in fp32
    sin: Tensor
    context: Tensor | None  # [batch]: how many tokens see each other. A cache knows that itself

    @classmethod
    def of(cls, positions: Tensor, context: Tensor | None, head_size: int) -> "Places":
        exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
        angles = positions[:, None, :, None] / ROTARY_BASE**exponents
        return cls(angles.cos(), angles.sin(), context)

    def rotate(self, heads: Tensor) -> Tensor:
        a, b = heads.chunk(2, -1)
        turned = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return turned.to(heads.dtype)


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, attend: Attention) -> None:
        super().__init__()
        self.layer, self.head_size, self.attend = layer, config.head_size, attend
        # GLM-130B's scores outgrow fp16, the more so the deeper. A Python int would make each
        # layer a case of its own for the compiler.
        self.headroom = cast(int, np.int64(layer + 1))
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = Linear(config.hidden_size, config.hidden_size)
        self.dropout = Dropout(config.dropout_at("attention"), f"scores {layer}", per_head=True)

    def forward(self, x: Tensor, places: Places, seed: int | None, cache: Cache | None) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, 3, self.head_size))  # [batch, length, heads, 3, size]
        query, key, value = qkv.transpose(1, 2).unbind(3)
        query, key = places.rotate(query), places.rotate(key)
        if cache is None:
            dropout = self.dropout.prepare(x.device, seed)
            heads = self.attend(query, key, value, dropout, places.context, self.headroom)
        else:
            heads = cache.attend(self.layer, query, key, value, int(self.headroom))
        return self.out(heads.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.approximate = "tanh" if config.activation == "gelu_tanh" else "none"
        self.up = Linear(config.hidden_size, 2 * config.ffn_size)
        self.down = Linear(config.ffn_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up(x).unflatten(-1, (-1, 2)).unbind(-1)
        return self.down(value * F.gelu(gate.contiguous(), approximate=self.approximate))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, attend: Attention) -> None:
        super().__init__()
        self.alpha = math.sqrt(2 * config.layers)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.norm_epsilon)
        self.attention = SelfAttention(config, layer, attend)
        self.attention_dropout = Dropout(config.dropout_at("residual"), f"attention {layer}")
        self.mlp_norm = nn.LayerNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = GatedMLP(config)
        self.mlp_dropout = Dropout(config.dropout_at("residual"), f"mlp {layer}")

    def forward(self, x: Tensor, places: Places, seed: int | None, cache: Cache | None) -> Tensor:
        x = self.attention_norm(x)  # the residual is the normalised value
        x = self.alpha * x + self.attention_dropout(self.attention(x, places, seed, cache), seed)
        x = self.mlp_norm(x)
        return self.alpha * x + self.mlp_dropout(self.mlp(x), seed)


class GLM(Stage):
    def __init__(
        self, architecture: Architecture, layers: range, attend: Attention, head: bool = True
    ) -> None:
        config, hidden = architecture.config, architecture.config.hidden_size
        super().__init__(layers, of=config.layers, head=head)
        self.head_size = config.head_size
        if self.is_first or self.is_last:
            self.tokens = Embedding(architecture.vocab_size, architecture.padded_vocab_size, hidden)
        if self.is_first:
            self.dropout = Dropout(config.dropout_at("embedding"), "embedding")
        self.blocks = nn.ModuleDict({str(i): Block(config, i, attend) for i in layers})
        if self.is_last:
            self.final_norm = nn.LayerNorm(hidden, config.norm_epsilon)

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,  # [batch, length]. With a cache, these two are its own
        context: Tensor | np.ndarray | None = None,
        labels: Tensor | None = None,
        loss_scale: float = 1.0,
        seed: int | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        positions = cache.positions if cache else positions
        assert positions is not None
        context = None if context is None else torch.as_tensor(context)
        places = Places.of(positions, context, self.head_size)
        if self.is_first:
            x = self.dropout(self.tokens(x), seed)
        for block in self.blocks.values():
            x = block(x, places, seed, cache)
        if not self.is_last:
            return x
        x = self.final_norm(x)
        return x if labels is None else self.tokens.loss(x, labels, loss_scale)
