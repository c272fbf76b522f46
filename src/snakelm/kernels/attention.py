"""Attention as the models call it: flash attention (`fused`), or else in tiles (`plain`)."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from snakelm.kernels import QUERY_TILE as QUERY_TILE
from snakelm.kernels.mask import CAUSAL, AttentionMask
from snakelm.kernels.native import attention as native
from snakelm.kernels.tiled_attention import scores_of, tiled_attention

AttentionKind = Literal["fused", "plain"]


class Attention(Protocol):
    def __call__(
        self,
        query: Tensor,  # all three are [batch, heads, length, head size]
        key: Tensor,
        value: Tensor,
        dropout: float = 0.0,
        mask: AttentionMask = CAUSAL,
        headroom: int = 1,
        upcast: bool = False,
    ) -> Tensor:
        """Self-attention. With fewer keys' heads, each serves a run of the queries' (GQA).

        Scores may be `headroom` times larger than the tensors' type can hold. With `upcast`, they
        are never rounded to it, which takes a matmul in fp32.
        """


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    mask: AttentionMask = CAUSAL,
    headroom: int = 1,  # the kernels keep scores in fp32
    upcast: bool = False,
) -> Tensor:
    mask = mask.within(query.size(2))
    if native.supports(query, key, value):
        return native.attend(query, key, value, mask, query.size(3) ** -0.5, dropout)
    seen, group = None, query.size(1) // key.size(1)
    if mask.context is not None or mask.hides_earlier_keys or mask.past:
        seen = ~mask.masked(range(query.size(2)), range(key.size(2)), query.device)
    if group > 1 and not takes_groups(query.device, query.dtype, query.size(3), seen is not None):
        key, value, group = _repeated(key, group), _repeated(value, group), 1
    return F.scaled_dot_product_attention(
        query, key, value, seen, dropout, is_causal=seen is None, enable_gqa=group > 1
    )


def _repeated(heads: Tensor, times: int) -> Tensor:
    return heads.transpose(1, 2).repeat_interleave(times, 2).transpose(1, 2)


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    mask: AttentionMask = CAUSAL,
    headroom: int = 1,
    upcast: bool = False,
) -> Tensor:
    mask, scale = mask.within(query.size(2)), query.size(3) ** -0.5
    return tiled_attention(query, key, value, mask, scale, dropout, headroom, upcast)


def attention_weights(
    query: Tensor, key: Tensor, masked: Tensor | None, headroom: int = 1, upcast: bool = False
) -> Tensor:
    headroom = headroom if query.dtype == torch.float16 else 1
    scaled = query * (query.size(3) ** -0.5 / headroom)  # first, to stay in range
    scores = scores_of(scaled, key, headroom, upcast)
    if masked is not None:
        scores.masked_fill_(masked, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype)


ATTENTION: dict[AttentionKind, Attention] = {"fused": fused_attention, "plain": plain_attention}

# T5's kind: (query, key, value, bias, dropout). Scores are not scaled. A bias that is a tensor
# broadcasts to [batch, heads, queries, keys], and is also the mask.
Bias = AttentionMask | Tensor
BiasedAttention = Callable[[Tensor, Tensor, Tensor, Bias, float], Tensor]


def shared_bias(attend: BiasedAttention, mask: AttentionMask, length: int) -> Bias:
    """For all the layers of a stack. PyTorch's kernel needs a dense one, which is made once."""
    assert mask.by_offset is not None
    if attend is fused_biased_attention and not native.supports(mask.by_offset):
        return mask.dense_bias(length, length)
    return mask


def fused_biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Bias, dropout: float = 0.0
) -> Tensor:
    if isinstance(bias, AttentionMask):
        if native.supports(query, key, value):
            return native.attend(query, key, value, bias, 1.0, dropout)
        bias = bias.dense_bias(query.size(2), key.size(2))
    return F.scaled_dot_product_attention(query, key, value, bias, dropout, scale=1.0)


def plain_biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Bias, dropout: float = 0.0
) -> Tensor:
    if isinstance(bias, AttentionMask):
        return tiled_attention(query, key, value, bias, 1.0, dropout)
    weights = (query @ key.mT).add_(bias).softmax(-1, dtype=torch.float32).to(query.dtype)
    return F.dropout(weights, dropout) @ value


BIASED_ATTENTION: dict[AttentionKind, BiasedAttention] = {
    "fused": fused_biased_attention,
    "plain": plain_biased_attention,
}


@cache
def takes_masks(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether a fused kernel of PyTorch's does, in decoding. Hygon's build has none.

    The math back end does not count: it copies the whole cache, which two matmuls only read.
    """
    noise = torch.randn(3, 2, 2, 32, head_size, generator=torch.Generator().manual_seed(0))
    query, keys, values = noise.to(device, dtype)[:, :, :, :19]  # a KV cache has spare room
    query = query[:, :, :1]
    masked = (torch.arange(19) > torch.tensor([[9], [17]]))[:, None, None].to(device)
    if (fused := _in_a_fused_kernel(query, keys, values, ~masked)) is None:
        return False
    return torch.allclose(fused, attention_weights(query, keys, masked) @ values, atol=0.05)


def takes_groups(device: torch.device, dtype: torch.dtype, head_size: int, masked: bool) -> bool:
    """Whether one takes fewer KV heads. If not, `enable_gqa` would run the math back end.

    It reads nothing back, so a step may be the first to ask. `probe_attention` checks the numbers.
    """
    return _takes_groups(device, dtype, head_size, masked)  # the compiler must not see the cache


@cache
def _takes_groups(device: torch.device, dtype: torch.dtype, head_size: int, masked: bool) -> bool:
    query = torch.zeros(2, 32, 4, head_size, device=device, dtype=dtype).transpose(1, 2)
    key = query[:, :2]
    seen = torch.ones(2, 1, 32, 32, device=device, dtype=torch.bool) if masked else None
    options = {"is_causal": not masked, "enable_gqa": True}
    return _in_a_fused_kernel(query, key, key, seen, **options) is not None


def _in_a_fused_kernel(*arguments: Any, **options: Any) -> Tensor | None:
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]  # see `changing_lengths`
    try:
        with sdpa_kernel(kernels), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return F.scaled_dot_product_attention(*arguments, **options)
    except (RuntimeError, ImportError, OSError):
        return None


@contextmanager
def changing_lengths() -> Iterator[None]:
    """Without cuDNN's attention, which takes long to make a plan for each new shape."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
