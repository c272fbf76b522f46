"""The inference engine: searches join and leave a running batch, a step at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from snakelm.infer.forward import Runner, share
from snakelm.infer.loading import LoadedModel, weight_bytes_per_step
from snakelm.infer.scheduler import Scheduler, Turn
from snakelm.infer.search import Search, not_finite
from snakelm.kernels import MOST_PRUNED_ROWS
from snakelm.kernels.attention import changing_lengths
from snakelm.kernels.native.gemv import PrunedLogits


class Step(NamedTuple):
    turns: list[Turn]
    weight_bytes: int  # that this rank read
    cache_bytes: int
    rejected: int  # drafted tokens


class Engine:
    """Every rank of a model must make the same calls, and its searches get the same tokens."""

    def __init__(self, model: LoadedModel, scheduler: Scheduler, uses_graph: bool = False) -> None:
        self._model, self.scheduler = model, scheduler
        self._runner = Runner(model, scheduler.slots.count, uses_graph)
        self._weight_bytes = weight_bytes_per_step(model.stage)

    @property
    def slot_bytes(self) -> int:
        """On this rank, once it has made a step."""
        return self._runner.cache.slot_bytes

    @torch.inference_mode()
    @changing_lengths()
    def step(self, pruner: PrunedLogits | None = None) -> Step:
        """Searches that are over then leave. A `pruner` is used where it suits them all."""
        scheduler = self.scheduler
        turns = scheduler.schedule()
        filled = sum(job.filled for job in scheduler.running.values())
        choosing = [turn for turn in turns if turn.logits]
        is_few = 0 < sum(turn.logits for turn in choosing) <= MOST_PRUNED_ROWS
        if not (is_few and all(turn.search.allows_pruning for turn in choosing)):
            pruner = None
        of_experts = self._model.routing.bytes_read
        logits = self._runner.logits([span for turn in turns for span in turn.spans], pruner)
        of_experts, all_rejected = self._model.routing.bytes_read - of_experts, 0
        for turn, proposal in zip(choosing, self._proposals(choosing, logits), strict=True):
            if rejected := turn.search.accept(proposal):
                scheduler.running[turn.search].take_back(rejected)
                all_rejected += rejected
            if turn.search.is_over:
                scheduler.remove(turn.search)
            if turn.search.has_failed:  # a masked NaN spreads to the earlier tokens of its chunk
                scheduler.slots.forget()
        weight_bytes = self._weight_bytes + of_experts - (pruner.saved_bytes if pruner else 0)
        return Step(turns, weight_bytes, filled * self.slot_bytes, all_rejected)

    def run(self, searches: Iterable[Search], pruner: PrunedLogits | None = None) -> Iterator[Step]:
        """Step until they are all over. Logits that are not finite are an error."""
        for search in searches:
            self.scheduler.add(search)
        while not self.scheduler.is_idle:
            step = self.step(pruner)
            if any(turn.search.has_failed for turn in step.turns):
                raise not_finite()
            yield step

    def _proposals(self, turns: Sequence[Turn], logits: Tensor | None) -> list[list[float]]:
        """The last stage's, on every rank."""
        if not turns:
            return []
        sizes = [turn.search.proposal_size(turn.logits) for turn in turns]
        if logits is None:
            together = torch.empty(sum(sizes), dtype=torch.float64, device=self._model.device)
        else:
            parts = []
            for kind, group in groupby(turns, lambda turn: type(turn.search)):
                searches, counts = zip(*((t.search, t.logits) for t in group), strict=True)
                own, logits = logits[: sum(counts)], logits[sum(counts) :]
                parts.append(kind.propose(searches, counts, own.float()))
            together = torch.cat(parts) if len(parts) > 1 else parts[0]
        numbers = iter(share(self._model, together).tolist())
        return [[next(numbers) for _ in range(size)] for size in sizes]
