"""T5: an encoder and a decoder of pre-norm blocks, with relative positions and no biases."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from snakelm.kernels.attention import (
    BIASED_ATTENTION,
    AttentionKind,
    Bias,
    BiasedAttention,
    shared_bias,
)
from snakelm.kernels.mask import AttentionMask
from snakelm.models.layers import (
    MLP,
    Branch,
    Dropout,
    Embedding,
    KeysAndValues,
    Linear,
    PairCache,
    Side,
    Stage,
    make_norm,
)
from snakelm.models.parts import AttentionSpec, MLPSpec
from snakelm.models.spec import LayerSpec, ModelSpec
from snakelm.models.t5.config import T5Config

_FP16_HEADROOM = 256


class RelativePositions(nn.Module):
    """For each head, a learned bias on the scores by how far the key is from the query."""

    def __init__(self, config: T5Config, causal: bool) -> None:
        super().__init__()
        self.causal, self.farthest = causal, config.position_distance
        self.weight = nn.Parameter(torch.empty(config.heads, config.position_buckets))

    def forward(self, length: int, padding: Tensor | None = None) -> AttentionMask:
        offsets = torch.arange(1 - length, length, device=self.weight.device)  # key - query
        return AttentionMask(self.causal, by_offset=self.at(offsets).contiguous(), padding=padding)

    def at(self, offsets: Tensor) -> Tensor:
        """[heads, offsets]."""
        return self.weight[:, self._buckets(offsets)]

    def _buckets(self, offsets: Tensor) -> Tensor:
        """Near distances have a bucket each, and far ones share them on a log scale."""
        count = self.weight.size(1) // (1 if self.causal else 2)
        distance, exact = offsets.abs(), count // 2
        growth = (distance.clamp(min=exact) / exact).log() / math.log(self.farthest / exact)
        far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
        buckets = torch.where(distance < exact, distance, far)
        return buckets if self.causal else buckets + count * (offsets > 0)


class Attention(Branch):
    def __init__(self, spec: AttentionSpec, place: str, attend: BiasedAttention) -> None:
        super().__init__()
        config = spec.config
        self.head_size, self.attend = config.head_size, attend
        self.query, self.key_value, self.out = map(Linear.of, spec.projections.values())
        self.dropout = Dropout(config.dropout_at("attention"), f"{place} scores", per_head=True)
        self.out_dropout = Dropout(config.dropout_at("residual"), place)

    def keys_and_values(self, seen: Tensor) -> KeysAndValues:
        """Each is [batch, heads, length, head size]."""
        both = self.key_value(seen).unflatten(-1, (-1, 2, self.head_size))
        key, value = both.transpose(1, 2).unbind(3)
        return key, value

    def queries(self, x: Tensor) -> Tensor:
        return self.query(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def joined(self, heads: Tensor) -> Tensor:
        return self.out(self.shrunk(heads).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, seen: KeysAndValues, bias: Bias, seed: int | None) -> Tensor:
        heads = self.attend(self.queries(x), *seen, bias, self.dropout.prepare(x.device, seed))
        return self.out_dropout(self.joined(heads), seed)


class Block(nn.Module):
    def __init__(self, spec: LayerSpec, layer: int, attend: BiasedAttention) -> None:
        super().__init__()
        self.layer = layer
        self.attention_norm = make_norm(spec.norm)
        self.attention = Attention(spec.attention, f"attention {layer}", attend)
        if spec.cross:
            self.cross_norm = make_norm(spec.norm)
            self.cross = Attention(spec.cross, f"cross {layer}", attend)
        self.mlp_norm = make_norm(spec.norm)
        assert isinstance(spec.mlp, MLPSpec)
        self.mlp = MLP(spec.mlp, layer)
        self.mlp_dropout = Dropout(spec.dropout, f"mlp {layer}")


class EncoderBlock(Block):
    def forward(self, x: Tensor, bias: Bias, seed: int | None) -> Tensor:
        normal = self.attention_norm(x)
        x = x + self.attention(normal, self.attention.keys_and_values(normal), bias, seed)
        return x + self.mlp_dropout(self.mlp(self.mlp_norm(x), seed), seed)


class DecoderBlock(Block):
    def forward(
        self, x: Tensor, bias: Bias, source: Tensor, padding: Bias, seed: int | None
    ) -> Tensor:
        normal = self.attention_norm(x)
        x = x + self.attention(normal, self.attention.keys_and_values(normal), bias, seed)
        seen = self.cross.keys_and_values(source)
        x = x + self.cross(self.cross_norm(x), seen, padding, seed)
        return x + self.mlp_dropout(self.mlp(self.mlp_norm(x), seed), seed)

    def decode(self, x: Tensor, by_distance: Tensor, source: Tensor, cache: PairCache) -> Tensor:
        """The same with a KV cache, which holds each source from its first step on."""
        own, cross, normal = self.attention, self.cross, self.attention_norm(x)
        if source.size(1):  # first: its slots are masked below, but must hold no NaN
            cache.store_source(self.layer, *cross.keys_and_values(source))
        query, (key, value) = own.queries(normal), own.keys_and_values(normal)
        x = x + own.joined(cache.attend_to_target(self.layer, query, key, value, by_distance))
        x = x + cross.joined(cache.attend_to_source(self.layer, cross.queries(self.cross_norm(x))))
        return x + self.mlp(self.mlp_norm(x), None)


class T5Stage(Stage, Branch):
    """Between stages, the source's states and the target's travel as one sequence."""

    def __init__(
        self, config: T5Config, spec: ModelSpec, layers: range, attention: AttentionKind, head: bool
    ) -> None:
        super().__init__(spec, layers, head)
        self.attend, self.norm_epsilon = BIASED_ATTENTION[attention], config.norm_epsilon
        encoder, decoder = spec.stacks
        self.encoder = [str(i) for i in layers if i in encoder.layers]
        self.decoder = [str(i) for i in layers if i in decoder.layers]
        self.ends_encoder = encoder.layers[-1] in layers
        dropout, norm = partial(Dropout, spec.embedding.dropout), spec.head.final_norm.norm
        if self.is_first:
            self.source_dropout, self.target_dropout = dropout("source"), dropout("target")
        if self.encoder:
            self.encoder_positions = RelativePositions(config, causal=False)
        if self.decoder:
            self.decoder_positions = RelativePositions(config, causal=True)
        self.blocks = nn.ModuleDict(
            {i: EncoderBlock(encoder.layer, int(i), self.attend) for i in self.encoder}
            | {i: DecoderBlock(decoder.layer, int(i), self.attend) for i in self.decoder}
        )
        if self.ends_encoder:
            self.encoder_norm, self.encoder_dropout = make_norm(norm), dropout("encoder")
        if self.is_last:
            self.decoder_norm, self.decoder_dropout = make_norm(norm), dropout("decoder")
        if self.is_last and not self.tied_head:
            self.head = Embedding.of(spec.head.table)

    def side_of(self, path: str) -> Side:
        in_encoder = path.startswith(("encoder_", *(f"blocks.{i}." for i in self.encoder)))
        return "source" if in_encoder or path.endswith(".cross.key_value") else "target"

    def make_headroom(self, dtype: torch.dtype) -> None:
        """Trained T5s overflow fp16 in the residual stream.

        Only norms read the stream, so dividing all of it by a power of two changes no result.
        """
        headroom = _FP16_HEADROOM if dtype == torch.float16 else 1
        for module in self.modules():
            if isinstance(module, Branch):
                module.headroom = headroom
            elif isinstance(module, nn.RMSNorm):
                module.eps = self.norm_epsilon / headroom**2

    def forward(
        self,
        x: Tensor,
        *,
        source_mask: Tensor | None = None,  # [batch, source length]: false on padding
        decoder_tokens: Tensor | None = None,
        labels: Tensor | None = None,
        loss_scale: float = 1.0,
        seed: int | None = None,
        cache: PairCache | None = None,  # instead of the first two. The ids are then one sequence
    ) -> Tensor:
        if cache:
            source, target = self._decode(x, cache)
        else:
            assert source_mask is not None and decoder_tokens is not None
            sources, targets = source_mask.size(1), decoder_tokens.size(1)
            if self.is_first:
                source = self.source_dropout(self.shrunk(self.tokens(x)), seed)
                target = self.target_dropout(self.shrunk(self.tokens(decoder_tokens)), seed)
            else:  # under sequence parallelism, the same share of each
                source, target = x.tensor_split([x.size(1) * sources // (sources + targets)], 1)
            padding = _padding(source_mask, source.dtype)
            source = self.encode(source, padding, seed)
            if self.decoder:
                bias = shared_bias(self.attend, self.decoder_positions(targets), targets)
                cross = AttentionMask(padding=padding)
                for layer in self.decoder:
                    target = self.blocks[layer](target, bias, source, cross, seed)
        if not self.is_last:
            return torch.cat([source, target], 1)
        target = self.decoder_dropout(self.decoder_norm(target), seed)
        if self.tied_head:
            target = target * target.size(2) ** -0.5
        return target if labels is None else self.output.loss(target, labels, loss_scale)

    def encode(self, source: Tensor, padding: Tensor, seed: int | None) -> Tensor:
        """This stage's part of the encoder."""
        if self.encoder:
            length = padding.size(1)
            bias = shared_bias(self.attend, self.encoder_positions(length, padding), length)
            for layer in self.encoder:
                source = self.blocks[layer](source, bias, seed)
        if self.ends_encoder:
            source = self.encoder_dropout(self.encoder_norm(source), seed)
        return source

    def _decode(self, x: Tensor, cache: PairCache) -> tuple[Tensor, Tensor]:
        """This stage's layers on one row of tokens: any new sources', and then the targets'."""
        x, mask = self.shrunk(self.tokens(x)) if self.is_first else x, cache.source_mask
        source, target = x.tensor_split([0 if mask is None else mask.numel()], 1)
        if mask is not None:
            source = self.encode(source.view(*mask.shape, -1), _padding(mask, x.dtype), None)
            source = source.flatten(0, 1)[None]
        if self.decoder:
            by_distance = self.decoder_positions.at(-torch.arange(cache.longest, device=x.device))
            for layer in self.decoder:
                block = cast(DecoderBlock, self.blocks[layer])
                target = block.decode(target, by_distance, source, cache)
        return source, target


def _padding(source_mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(source_mask, 0.0, -torch.inf).to(dtype)
