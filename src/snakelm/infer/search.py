"""What the engine asks of a search, and what sampling and beam search share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.infer.processors import LogitsProcessors
from snakelm.models.prompting import Prefix


class Search(ABC):
    """The choice, or the scoring, of the tokens that follow one prefix.

    The last pipeline stage makes a proposal, and all ranks are sent the same one to accept. So
    they agree on every token and on when to stop, whatever their rounding.
    """

    beams = 1
    cached = 0  # tokens of its prompt that it found in the prefix cache
    allows_pruning = False  # whether it needs no logit but the largest

    def __init__(self, prefix: Prefix, wanted: int = 1) -> None:
        """It gets the logits of the `wanted` last tokens of the prefix."""
        self.prefix, self.wanted, self.prompt = prefix, wanted, [*prefix.source, *prefix.ids]
        self.completion: list[int] = []  # what is settled, with the end token if there was one
        self.is_over = self.has_failed = False  # it fails if the logits are not finite

    @property
    def slots(self) -> int:
        """The most that it needs in the KV cache."""
        return len(self.prompt)

    @classmethod
    @abstractmethod
    def propose(cls, searches: Sequence[Any], counts: Sequence[int], logits: Tensor) -> Tensor:
        """For several at once, each with its count of rows in `logits`: a flat tensor in fp64."""

    @abstractmethod
    def proposal_size(self, rows: int) -> int: ...

    @abstractmethod
    def accept(self, proposal: list[float]) -> int:
        """Returns how many drafted tokens were fed in vain."""

    def continuations(self, drafts: int) -> list[tuple[int, list[int]]]:
        """For each beam, the one that it continues and what to feed: a token, and any drafts."""
        return []


class Writing(Search):
    """It writes `budget` tokens at most."""

    def __init__(
        self, prefix: Prefix, budget: int, settings: InferenceConfig, processors: LogitsProcessors
    ) -> None:
        super().__init__(prefix)
        self.budget, self.beams = budget, settings.beams
        self.settings, self.processors = settings, processors
        self._never = torch.tensor(sorted(processors.never), dtype=torch.long)
        self._depends_on_position = processors.depend_on_position

    @property
    def slots(self) -> int:
        return len(self.prompt) + self.beams * (self.budget - 1)  # the last token is never fed

    def process(self, scores: Tensor, completions: Sequence[list[int]]) -> Tensor:
        """Apply the repetition penalty and the processors, in place. A row follows a completion."""
        prefix = self.prefix.ids
        if (penalty := self.settings.repetition_penalty) != 1:
            longest = max(map(len, completions))
            padded = [prefix + ids + prefix[:1] * (longest - len(ids)) for ids in completions]
            seen = torch.tensor(padded, device=scores.device)
            before = scores.gather(1, seen)
            scores.scatter_(1, seen, torch.where(before < 0, before * penalty, before / penalty))
        if len(self._never):
            self._never = self._never.to(scores.device)
            scores.index_fill_(1, self._never, -torch.inf)
        for row, completion in enumerate(completions if self._depends_on_position else ()):
            sequence, is_last = prefix + completion, len(completion) == self.budget - 1
            if forced := self.processors.forced_after(sequence, is_last):
                scores[row] = -torch.inf
                scores[row, forced] = 0
            elif ruled_out := list(self.processors.ruled_out_after(sequence, len(completion))):
                scores[row, ruled_out] = -torch.inf
        return scores


def not_finite() -> UserError:
    return UserError(
        "the model's logits are not finite. If it overflows in fp16, use bf16 or fp32. "
        "Otherwise its weights have diverged: use an earlier checkpoint."
    )
