"""The log-probabilities of tokens that are given."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakelm.infer.search import Search
from snakelm.models.prompting import Prefix


class LogProbability(NamedTuple):
    token: int
    value: float
    top: dict[int, float]  # the likeliest tokens in its place, best first


def log_probabilities(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """In fp64, a row for each of `logits`: its token's, and then `top` tokens' and their ids."""
    values = logits.log_softmax(-1)
    best, ids = values.max(-1, keepdim=True) if top == 1 else values.topk(top)
    return torch.cat([each.double() for each in (values.gather(1, tokens[:, None]), best, ids)], 1)


def read_log_probability(token: int, row: Sequence[float]) -> LogProbability:
    top = len(row) // 2
    ids = map(int, row[1 + top :])
    return LogProbability(token, row[0], dict(zip(ids, row[1 : 1 + top], strict=True)))


class Scoring(Search):
    """Of each of `targets`, after the prefix and those before it."""

    def __init__(self, prefix: Prefix, targets: Sequence[int], top: int = 1) -> None:
        super().__init__(prefix._replace(ids=[*prefix.ids, *targets[:-1]]), len(targets))
        self._targets, self._top = targets, top
        self.scores: list[LogProbability] = []

    @classmethod
    def propose(
        cls, searches: Sequence["Scoring"], counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        parts = []
        for search, own in zip(searches, logits.split(list(counts)), strict=True):
            tokens = torch.tensor(search._next(own.size(0)), device=logits.device)
            parts.append(log_probabilities(own, tokens, search._top).flatten())
        return torch.cat(parts)

    def proposal_size(self, rows: int) -> int:
        return rows * (1 + 2 * self._top)

    def accept(self, proposal: list[float]) -> int:
        width = self.proposal_size(1)
        for row, token in enumerate(self._next(len(proposal) // width)):
            self.scores.append(
                read_log_probability(token, proposal[row * width : (row + 1) * width])
            )
            self.has_failed |= not math.isfinite(self.scores[-1].value)
        self.is_over = self.has_failed or len(self.scores) == len(self._targets)
        return 0

    def _next(self, count: int) -> Sequence[int]:
        return self._targets[len(self.scores) : len(self.scores) + count]
