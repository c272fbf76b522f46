"""Rotary position embeddings (RoPE). The two halves of a head are paired, as in transformers."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from snakelm.config.rope import RopeScaling
from snakelm.kernels.elementwise import rotate


class RotaryEmbedding(NamedTuple):
    """At the positions of some tokens. Every layer uses the same."""

    cos: Tensor  # [batch, length, 1, 1, head size / 2], in fp32
    sin: Tensor

    @classmethod
    def at(
        cls, positions: Tensor, head_size: int, base: float, scaling: RopeScaling | None = None
    ) -> "RotaryEmbedding":
        exponents = torch.arange(0, head_size, 2, device=positions.device) / head_size
        periods = base**exponents  # positions for each radian
        positions = positions[..., None, None, None]
        if scaling is None:
            angles = positions / periods
            return cls(angles.cos(), angles.sin())
        kept = _kept_share(periods, base, scaling)
        angles = positions * ((kept + (1 - kept) / scaling.factor) / periods)
        return cls(angles.cos() * scaling.amplitude, angles.sin() * scaling.amplitude)

    def rotate(self, heads: Tensor) -> Tensor:
        """[batch, length, KV heads, heads for each, head size]."""
        return rotate(heads, self.cos, self.sin)


def slowdowns(head_size: int, base: float, scaling: RopeScaling) -> Tensor:
    """How many times slower each frequency becomes."""
    periods = base ** (torch.arange(0, head_size, 2) / head_size)
    kept = _kept_share(periods, base, scaling)
    return torch.ones_like(periods) / (kept + (1 - kept) / scaling.factor)


def _kept_share(periods: Tensor, base: float, scaling: RopeScaling) -> Tensor | float:
    """Each frequency becomes a mix of itself, by this share, and of itself slowed."""
    if scaling.original_positions is None:
        return 0.0
    most_turns = scaling.original_positions / (2 * math.pi)
    if scaling.type == "llama3":
        fewest, most = scaling.low_freq_factor, scaling.high_freq_factor
        return ((most_turns / periods - fewest) / (most - fewest)).clamp(0, 1)
    count, limits = len(periods), (scaling.beta_fast, scaling.beta_slow)
    first, last = (count * math.log(most_turns / turns, base) for turns in limits)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    indices = torch.arange(count, device=periods.device)
    return 1 - ((indices - first) / (last - first or 1e-3)).clamp(0, 1)
