"""One sequence, greedy or drawn, and perhaps with speculative decoding."""

from collections.abc import Sequence
from hashlib import blake2s

import torch
from torch import Tensor

from snakelm.config import InferenceConfig
from snakelm.infer.drafts import NgramDrafts
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.scoring import LogProbability, log_probabilities, read_log_probability
from snakelm.infer.search import Writing
from snakelm.kernels.sampling import NO_TOKEN, Choice, sample
from snakelm.models.prompting import Prefix


class Sampling(Writing):
    """A token's noise follows from the seed, the prompt, the sample's `number` and its own place.

    So a draft is accepted if it is the very token that is drawn there, and the text is the same
    with drafts as without. A proposal is a token for each row. With `top`, the rows'
    log-probabilities follow, which are the model's own, before any processor or temperature.
    """

    def __init__(
        self,
        prefix: Prefix,
        budget: int,
        settings: InferenceConfig,
        processors: LogitsProcessors,
        number: int = 0,
        top: int | None = None,
    ) -> None:
        super().__init__(prefix, budget, settings, processors)
        self._stream = blake2s(repr((settings.seed, number, self.prompt)).encode()).digest()
        self._drafts = NgramDrafts(self.prompt) if settings.speculate else None
        self._drafted: list[int] = []
        self._top, self.scores = top, list[LogProbability]()
        self.allows_pruning = top is None and allows_pruning(settings, processors)

    @classmethod
    def propose(
        cls, searches: Sequence["Sampling"], counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        choices: list[Choice] = []
        is_scored = any(search._top is not None for search in searches)
        unprocessed = logits.clone().split(list(counts)) if is_scored else ()
        for search, count in zip(searches, counts, strict=True):
            completions = [search.completion + search._drafted[:n] for n in range(count)]
            search.process(logits[len(choices) : len(choices) + count], completions)
            choices += (search._choice(len(completion)) for completion in completions)
        tokens = sample(logits, choices)
        if not is_scored:
            return tokens
        parts = []
        for search, rows, own in zip(
            searches, unprocessed, tokens.split(list(counts)), strict=True
        ):
            parts.append(own)
            if search._top is not None:
                parts.append(
                    log_probabilities(rows, own.long().clamp(min=0), search._top).flatten()
                )
        return torch.cat(parts)

    def _choice(self, place: int) -> Choice:
        if (settings := self.settings).greedy:
            return Choice()
        seed = blake2s(str(place).encode(), digest_size=4, key=self._stream).digest()
        return Choice(
            settings.temperature, settings.top_k, settings.top_p, int.from_bytes(seed, "little")
        )

    def proposal_size(self, rows: int) -> int:
        return rows if self._top is None else rows * (2 + 2 * self._top)

    def accept(self, proposal: list[float]) -> int:
        completion, drafted = self.completion, self._drafted
        rows, width = 1 + len(drafted), self.proposal_size(1) - 1
        for row, token in enumerate(map(int, proposal[:rows])):
            if token == NO_TOKEN:
                self.is_over = self.has_failed = True
                break
            completion.append(token)
            if width:
                start = rows + row * width
                self.scores.append(read_log_probability(token, proposal[start : start + width]))
            if self._drafts:
                self._drafts.append(token)
            is_full = len(completion) == self.budget
            self.is_over = is_full or self.processors.ends(self.prefix.ids, completion)
            if self.is_over or drafted[row : row + 1] != [token]:
                break
        return len(drafted) - row

    def continuations(self, drafts: int) -> list[tuple[int, list[int]]]:
        if self._drafts:
            self._drafted = self._drafts.draft(min(drafts, self.budget - len(self.completion) - 1))
        return [(0, [self.completion[-1], *self._drafted])]


def allows_pruning(settings: InferenceConfig, processors: LogitsProcessors) -> bool:
    """Whether the largest logit is sure to be chosen, or one that the pruner knows about.

    A CPU can find that one in a quarter of the bytes.
    """
    takes_the_best = settings.greedy and settings.beams == 1 and settings.repetition_penalty == 1
    return takes_the_best and not processors.depend_on_position
