"""Beam search. It keeps, finishes and ranks sequences as transformers does."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakelm.config import InferenceConfig
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.search import Writing
from snakelm.models.prompting import Prefix


class _Beam(NamedTuple):
    score: float  # the sum of log-probabilities. Once it has ended, with the length penalty
    ids: list[int]
    parent: int = 0


class BeamSearch(Writing):
    """A proposal is the best candidates' scores, and then their indices in [beams, vocabulary]."""

    def __init__(
        self, prefix: Prefix, budget: int, settings: InferenceConfig, processors: LogitsProcessors
    ) -> None:
        super().__init__(prefix, budget, settings, processors)
        self._live = [_Beam(0.0, [])]
        self._ended: list[_Beam] = []  # best first
        own, prompting = processors, processors.prompting
        endings = (prompting.end_ids, own.stop_phrases, own.stop_words, own.keys.stop_strings)
        # Enough to keep every beam alive, even if each also ends in every way that it can.
        enough = self.beams * max(2, 1 + sum(map(len, endings)))
        self._candidates = min(enough, prompting.vocab_size)

    @classmethod
    def propose(
        cls, searches: Sequence["BeamSearch"], counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        so_far = [[beam.score] for search in searches for beam in search._live]
        sums = torch.tensor(so_far, device=logits.device).split(list(counts))
        parts: list[Tensor] = []
        for search, scores, before in zip(
            searches, logits.log_softmax(-1).split(list(counts)), sums, strict=True
        ):
            search.process(scores, [beam.ids for beam in search._live]).add_(before)
            parts += (each.double() for each in scores.flatten().topk(search._candidates))
        return torch.cat(parts)

    def proposal_size(self, rows: int) -> int:
        return 2 * self._candidates

    def accept(self, proposal: list[float]) -> int:
        scores, indices = proposal[: self._candidates], proposal[self._candidates :]
        if not math.isfinite(scores[0]):  # NaN sorts first
            self.is_over = self.has_failed = True
            return 0
        pairs, vocab_size = zip(scores, indices, strict=True), self.processors.prompting.vocab_size
        self._extend((score, *divmod(int(index), vocab_size)) for score, index in pairs)
        if self.is_over:
            self.completion = self._ended[0].ids
        return 0

    def continuations(self, drafts: int) -> list[tuple[int, list[int]]]:
        return [(beam.parent, beam.ids[-1:]) for beam in self._live]

    def _extend(self, candidates: Iterable[tuple[float, int, int]]) -> None:
        """Each candidate is a score, a live beam and a token. The best come first."""
        live: list[_Beam] = []
        for place, (score, parent, token) in enumerate(candidates):
            if len(live) == self.beams or score == -math.inf:
                break
            beam = _Beam(score, [*self._live[parent].ids, token], parent)
            if len(beam.ids) < self.budget and not self.processors.ends(self.prefix.ids, beam.ids):
                live.append(beam)
            elif place < self.beams:
                self._ended.append(beam._replace(score=self._penalised(score, len(beam.ids))))
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self.beams]
        self.is_over = not live or (len(self._ended) == self.beams and self._is_beaten(live[0]))
        self._live = live

    def _is_beaten(self, best: _Beam) -> bool:
        """Whether to give up on the best live beam, now that enough have ended."""
        early_stopping = self.processors.keys.early_stopping
        hopes_to_grow = early_stopping == "never" and self.settings.length_penalty > 0
        hope = self._penalised(best.score, self.budget if hopes_to_grow else len(best.ids))
        return early_stopping is True or hope <= self._ended[-1].score

    def _penalised(self, score: float, length: int) -> float:
        return score / length**self.settings.length_penalty
