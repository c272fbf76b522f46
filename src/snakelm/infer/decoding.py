"""Completing prompts that share their settings, and timing that."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from snakelm.config import InferenceConfig
from snakelm.infer.beams import BeamSearch
from snakelm.infer.engine import Engine
from snakelm.infer.graph import FEWEST_STEPS, probe_graph
from snakelm.infer.loading import LoadedModel
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.sampling import Sampling, allows_pruning
from snakelm.infer.scheduler import Scheduler
from snakelm.infer.search import Search
from snakelm.kernels.native import gemv
from snakelm.kernels.native.gemv import PrunedLogits

# Called after each step with every prompt's completion so far, and whether that is finished.
Watcher = Callable[[Sequence[list[int]], Sequence[bool]], None]


@dataclass
class Timing:
    prefill_seconds: list[float] = field(default_factory=list)  # of each step that took in prompts
    decode_seconds: float = 0.0  # the other steps. The counts below are of that time
    steps: int = 0
    tokens: int = 0
    drafted: int = 0
    rejected: int = 0  # of those
    cache_bytes: int = 0  # that this rank read
    weight_bytes: int = 0


class Decoder:
    """Every rank of a model must make the same calls, and gets the same answers."""

    def __init__(
        self, model: LoadedModel, settings: InferenceConfig, processors: LogitsProcessors
    ) -> None:
        self._model, self._settings, self._processors = model, settings, processors
        self._engine: Engine | None = None
        self.timing = Timing()
        self.uses_graph = (
            settings.graph
            and settings.max_new_tokens >= FEWEST_STEPS
            and not model.why_eager
            and probe_graph(model.device, model.dtype, model.tensor_group)
        )
        prunes = allows_pruning(settings, processors)
        self.pruner = make_pruner(model, processors.never) if prunes else None

    def complete(
        self, prompts: Sequence[list[int]], watch: Watcher | None = None, resumes: bool = False
    ) -> list[list[int]]:
        """The rest of each prompt's line. A prompt with several blanks takes a pass for each.

        For several `samples`, each prompt comes that many times in a row. Only a call that
        `resumes` finds the earlier calls' tokens in the prefix cache.
        """
        if self._engine and not resumes:
            self._engine.scheduler.slots.forget()
        prompting = self._processors.prompting
        completions: list[list[int]] = [[] for _ in prompts]
        finished = [False] * len(prompts)
        while rows := [row for row, is_finished in enumerate(finished) if not is_finished]:
            row_of = {self._search(prompts[row] + completions[row], row): row for row in rows}
            before = list(completions)
            for advanced in self._run(list(row_of)):
                for search in advanced:
                    row = row_of[search]
                    completions[row] = before[row] + search.completion
                    if search.is_over:
                        opening = prompting.next_pass(prompts[row] + completions[row])
                        completions[row] += opening
                        finished[row] = not opening
                if watch:
                    watch(completions, finished)
        return completions

    def _search(self, line: list[int], row: int) -> Search:
        settings, processors = self._settings, self._processors
        prefix = processors.prompting.prefix(line)
        # Never 0: a filling frees the position of its blank for the next pass.
        budget = settings.max_new_tokens
        if processors.max_length is not None:
            budget = min(budget, processors.max_length - len(prefix.ids))
        if not prefix.source:  # an encoder's positions are relative, and have no last one
            budget = min(budget, self._model.positions - len(prefix.ids))
        if settings.beams > 1:
            return BeamSearch(prefix, budget, settings, processors)
        return Sampling(prefix, budget, settings, processors, row % settings.samples)

    def _run(self, searches: Sequence[Search]) -> Iterator[list[Search]]:
        """Yield those that each step has advanced. The caller's time is not counted."""
        started, timing = time.perf_counter(), self.timing
        engine, self._engine = self._engine_for(searches), None  # an error would leave it half-way
        untimed: Counter[Search] = Counter()  # tokens that came in a step with a prefill
        for step in engine.run(searches, self.pruner):
            seconds, advanced = time.perf_counter() - started, [t.search for t in step.turns]
            if any(turn.is_prefill for turn in step.turns):
                timing.prefill_seconds.append(seconds)
                untimed.update(advanced)
            else:
                timing.decode_seconds += seconds
                timing.steps += 1
                timing.drafted += sum(len(s.ids) - 1 for t in step.turns for s in t.spans)
                timing.rejected += step.rejected
                timing.cache_bytes += step.cache_bytes
                timing.weight_bytes += step.weight_bytes
            yield advanced
            started = time.perf_counter()
        timing.tokens += sum(max(0, len(each.completion) - untimed[each]) for each in searches)
        self._engine = engine

    def _engine_for(self, searches: Sequence[Search]) -> Engine:
        """With room for any batch of them. It grows by half at least, as a chat's history does."""
        size = self._settings.batch_size
        slots = sum(sorted(search.slots for search in searches)[-size:])
        before = self._engine.scheduler.slots.count if self._engine else 0
        if self._engine and slots <= before:
            return self._engine
        return Engine(self._model, Scheduler(max(slots, before * 3 // 2), size), self.uses_graph)


def make_pruner(model: LoadedModel, never: Collection[int]) -> PrunedLogits | None:
    """For searches that rule out no other ids than these."""
    if not model.stage.is_last:
        return None
    layer = model.stage.output
    if not gemv.can_prune(layer.weight):
        return None
    unwanted = (*never, *range(layer.size, layer.rows.stop))
    excluded = [row - layer.rows.start for row in unwanted if row in layer.rows]
    return PrunedLogits(layer.weight, excluded)
