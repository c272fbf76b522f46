"""experts.c: routing tokens, and passing each through the SwiGLUs that it chose."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from snakelm.kernels.native import gemv, library
from snakelm.kernels.native.gemv import Panels


class Routing:
    """What a model's mixtures are told and tell, in memory that a graph's replay uses too."""

    def __init__(self) -> None:
        self.numbers = np.array([sys.maxsize, 0], np.int64)

    @property
    def real_tokens(self) -> int:
        """Any further ones are padding. They choose no experts, and their result is zero."""
        return int(self.numbers[0])

    @contextmanager
    def padded_after(self, tokens: int) -> Iterator[None]:
        self.numbers[0] = tokens
        try:
            yield
        finally:
            self.numbers[0] = sys.maxsize

    @property
    def bytes_read(self) -> int:
        """Of experts, so far. Each counts once in a pass, however many tokens chose it."""
        return int(self.numbers[1])

    def count(self, read_bytes: int) -> None:
        self.numbers[1] += read_bytes


class PackedExperts:
    """A layer's router and experts, which are alike in shape and bits."""

    def __init__(
        self,
        router: Panels,
        ups: Sequence[Panels],
        downs: Sequence[Panels],
        per_token: int,
        normalizes: bool,
        routing: Routing,
    ) -> None:
        self._router, self._weights = router, (ups, downs)  # the tables have only addresses
        tables = (library.table_of([(w.values, w.scales) for w in each]) for each in (ups, downs))
        sizes = downs[0].inputs, downs[0].bits, ups[0].nbytes + downs[0].nbytes
        self._settings: tuple[library.Argument, ...]
        self._settings = per_token, normalizes, *tables, *sizes, torch.from_numpy(routing.numbers)

    def __call__(self, tokens: Tensor) -> Tensor:
        """[tokens, width], to the same."""
        tokens = tokens.contiguous()
        logits = gemv.multiply(tokens, self._router, None, torch.float32)
        out = torch.empty_like(tokens)
        library.call("mix_experts", tokens, logits, *self._settings, out)
        return out
