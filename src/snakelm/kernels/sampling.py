"""From logits to tokens: temperature, top-k, top-p, and the draw.

Each token's probability is divided by exponential noise, and the largest wins (the Gumbel-max
trick). Rounding, which differs with layout and batch, then matters only in a near tie of the best
two. In a cumulative sum it would move every boundary of a long tail. The noise is a hash of the
seed and the token, so every device draws the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snakelm.kernels.native import library

NO_TOKEN = -1  # the logits were not finite

_WORD = 2**32 - 1
_BELOW_ONE = 2**-31 * (1 - 2**-23)  # times 31 bits, even when those have been rounded up
_COLDEST = 1e-30  # fp32 would round a lower temperature to 0


class Choice(NamedTuple):
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # keeps so many of the best, and their ties. 0 keeps all
    top_p: float = 1.0  # and of those, the fewest whose probabilities reach this
    seed: int = 0  # of 32 bits


def sample(logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    """A token for each row of fp32 `logits`, in fp64 as proposals are."""
    if not library.supports(logits):
        return plain_sample(logits, choices)
    if logits.dtype != torch.float32 or logits.size(0) != len(choices):
        raise ValueError(f"{len(choices)} choices do not suit {logits.dtype} {logits.shape}")
    tokens = logits.new_empty(len(choices), dtype=torch.float64)
    library.call("sample", logits, torch.from_numpy(_table(choices, logits.size(1))), tokens)
    return tokens


def plain_sample(logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    best, tokens = logits.max(-1)
    if any(choice.temperature for choice in choices):
        size = logits.size(1)
        table = _table(choices, size)
        temperature, top_k, top_p, seed = torch.from_numpy(table.T[..., None]).to(best.device)
        weights = (logits - best[:, None]).div_(temperature.float().clamp(min=_COLDEST)).exp_()
        if cutting := [int(k) for _, k, p, _ in table if k < size or p < 1]:
            weights = _truncated(weights, logits, top_k.long(), top_p.float(), max(cutting))
        drawn = weights.div_(_noise(seed.long(), size)).argmax(-1)
        tokens = drawn.where(temperature[:, 0] > 0, tokens)
    return tokens.where(best.isfinite(), NO_TOKEN).double()


def _table(choices: Sequence[Choice], size: int) -> np.ndarray:
    rows = [(t and max(t, _COLDEST), min(k or size, size), p, seed) for t, k, p, seed in choices]
    return np.array(rows, np.float64)


def _truncated(weights: Tensor, logits: Tensor, top_k: Tensor, top_p: Tensor, most: int) -> Tensor:
    """A row that has a cut needs `most` of its best tokens, or fewer."""
    ranked, order = logits.topk(most)
    last = (top_k - 1).clamp(max=most - 1)
    weights.masked_fill_((logits < ranked.gather(1, last)) & (top_k <= most), 0)
    is_short = weights.gather(1, order).cumsum(-1) < top_p * weights.sum(-1, keepdim=True)
    last = last.minimum(is_short.sum(-1, keepdim=True))
    return weights.masked_fill_((logits < ranked.gather(1, last)) & (top_p < 1), 0)


def _noise(seeds: Tensor, size: int) -> Tensor:
    """As in sampling.c: MurmurHash3's finaliser, on steps of the golden ratio."""
    x = (torch.arange(size, device=seeds.device) * 0x9E3779B9 + seeds).bitwise_and_(_WORD)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x.bitwise_xor_(x >> shift).mul_(factor).bitwise_and_(_WORD)
    uniform = (x.bitwise_xor_(x >> 16) >> 1).float().add_(0.5).mul_(_BELOW_ONE)
    return uniform.neg_().log1p_().neg_()
