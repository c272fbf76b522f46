"""One sequence, greedy or drawn, and perhaps with speculative decoding."""

from collections.abc import Sequence
from hashlib import blake2s

from torch import Tensor

from snakelm.config import InferenceConfig
from snakelm.infer.drafts import NgramDrafts
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.search import Writing
from snakelm.kernels.sampling import NO_TOKEN, Choice, sample
from snakelm.models.prompting import Prefix


class Sampling(Writing):
    """A token's noise follows from the seed, the prompt, the sample's `number` and its own place.

    So a draft is accepted if it is the very token that is drawn there, and the text is the same
    with drafts as without. A proposal is a token for each row.
    """

    def __init__(
        self,
        prefix: Prefix,
        budget: int,
        settings: InferenceConfig,
        processors: LogitsProcessors,
        number: int = 0,
    ) -> None:
        super().__init__(prefix, budget, settings, processors)
        self._stream = blake2s(repr((settings.seed, number, self.prompt)).encode()).digest()
        self._drafts = NgramDrafts(self.prompt) if settings.speculate else None
        self._drafted: list[int] = []

    @classmethod
    def propose(
        cls, searches: Sequence["Sampling"], counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        choices: list[Choice] = []
        for search, count in zip(searches, counts, strict=True):
            completions = [search.completion + search._drafted[:n] for n in range(count)]
            search.process(logits[len(choices) : len(choices) + count], completions)
            choices += (search._choice(len(completion)) for completion in completions)
        return sample(logits, choices)

    def _choice(self, place: int) -> Choice:
        if (settings := self.settings).greedy:
            return Choice()
        seed = blake2s(str(place).encode(), digest_size=4, key=self._stream).digest()
        return Choice(
            settings.temperature, settings.top_k, settings.top_p, int.from_bytes(seed, "little")
        )

    def proposal_size(self, rows: int) -> int:
        return rows

    def accept(self, proposal: list[float]) -> int:
        completion, drafted = self.completion, self._drafted
        for row, token in enumerate(map(int, proposal)):
            if token == NO_TOKEN:
                self.is_over = self.has_failed = True
                break
            completion.append(token)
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
