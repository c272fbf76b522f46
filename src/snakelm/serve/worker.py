"""The engine's loop, on every rank. The first takes the orders, and passes them on."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple

import orjson

from snakelm.infer.engine import Engine
from snakelm.infer.sampling import Sampling
from snakelm.infer.scoring import LogProbability, Scoring
from snakelm.infer.search import Search
from snakelm.kernels.native.gemv import PrunedLogits
from snakelm.models.prompting import Prefix
from snakelm.parallel.mesh import Mesh
from snakelm.serve.served import Served

_IDLE_SECONDS = 0.25  # between looks at whether to stop, and whether the other ranks are there

Finish = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Job:
    """One choice of a request."""

    number: int
    prompt: list[int]
    max_tokens: int
    settings: dict[str, Any]  # see `Served.search_settings`
    sample: int  # of its prompt
    is_chat: bool
    ignores_end: bool
    top: int | None  # how many of the likeliest tokens go with each one's log-probability
    scores_prompt: bool


class Update(NamedTuple):
    """What a step has added to a job."""

    number: int
    tokens: list[int]
    scores: list[LogProbability]  # of those tokens or, if there are none, of all the prompt's
    cached: int = 0  # tokens of its prompt that were not computed again
    finish: Finish | None = None


class _Progress:
    """A job may take several searches: to score its prompt, and one for each blank."""

    def __init__(self, job: Job, served: Served) -> None:
        self.job, self._processors = job, served.processors(job.is_chat, job.ignores_end)
        self._settings = served.settings.model_copy(update=job.settings)
        self._positions = served.config.context_length
        self._finish: Finish = "length"
        self._searches, self._reported = self._each_search(), 0
        self.search = next(self._searches, None)

    def _each_search(self) -> Iterator[Search]:
        job, prompting = self.job, self._processors.prompting
        if job.scores_prompt and len(job.prompt) > 1:
            yield Scoring(Prefix(job.prompt[:1]), job.prompt[1:], job.top or 0)
        line, left = job.prompt, job.max_tokens
        while left:
            prefix = prompting.prefix(line)
            budget = left if prefix.source else min(left, self._positions - len(prefix.ids))
            search = Sampling(prefix, budget, self._settings, self._processors, job.sample, job.top)
            yield search
            line, left = line + search.completion, left - len(search.completion)
            if not (opening := prompting.next_pass(line)):
                has_ended = self._processors.ends(prefix.ids, search.completion)
                self._finish = "stop" if has_ended else "length"
                return
            line += opening

    def advance(self) -> Update | None:
        """After a step. If its search is over, `search` becomes the next, or None."""
        search, number = self.search, self.job.number
        if search is None or search.has_failed:
            self.search = None
            return Update(number, [], [], finish="error" if search else "length")
        assert isinstance(search, Sampling | Scoring)
        tokens = search.completion[self._reported :]
        if not (tokens or search.is_over):
            return None
        update = Update(number, tokens, search.scores[self._reported :], search.cached)
        self._reported += len(tokens)
        if search.is_over:
            self.search, self._reported = next(self._searches, None), 0
        return update if self.search else update._replace(finish=self._finish)


class Worker:
    def __init__(
        self, served: Served, mesh: Mesh, engine: Engine, pruner: PrunedLogits | None
    ) -> None:
        self._served, self._mesh, self._engine, self._pruner = served, mesh, engine, pruner
        self.scheduler = engine.scheduler
        self.orders: SimpleQueue[list[Job] | int] = SimpleQueue()  # a number cancels that job
        self._jobs: dict[int, _Progress] = {}
        self._of_search: dict[Search, _Progress] = {}

    def run(self, publish: Callable[[list[Update]], object], goes_on: Callable[[], bool]) -> None:
        """Only the first rank calls the two functions."""
        while (orders := self._next_orders(goes_on)) is not None:
            updates: list[Update | None] = []
            for order in orders:
                if isinstance(order, int):
                    self._cancel(order)
                elif not self._queue(progress := _Progress(order, self._served)):
                    updates.append(progress.advance())
            if not self.scheduler.is_idle:
                updates += (self._advance(t.search) for t in self._engine.step(self._pruner).turns)
            if self._mesh.rank == 0 and (news := [each for each in updates if each]):
                publish(news)

    def _queue(self, progress: _Progress) -> bool:
        if progress.search is None:
            return False
        self._jobs[progress.job.number] = self._of_search[progress.search] = progress
        self.scheduler.add(progress.search)
        return True

    def _advance(self, search: Search) -> Update | None:
        progress = self._of_search[search]
        update = progress.advance()
        if search.is_over:
            del self._of_search[search], self._jobs[progress.job.number]
            self._queue(progress)
        return update

    def _cancel(self, number: int) -> None:
        if (progress := self._jobs.pop(number, None)) and progress.search:
            del self._of_search[progress.search]
            self.scheduler.remove(progress.search)

    def _next_orders(self, goes_on: Callable[[], bool]) -> list[Job | int] | None:
        """The same on every rank. None ends the loop."""
        orders: list[Job | int] | None = []
        if self._mesh.rank == 0:
            orders = list(self._take()) if goes_on() else None
        if self._mesh.layout.ranks == 1:
            return orders
        sent = b"" if orders == [] else orjson.dumps(orders)
        received = orjson.loads(self._mesh.broadcast(sent) or b"[]")
        return received and [each if isinstance(each, int) else Job(**each) for each in received]

    def _take(self) -> Iterator[Job | int]:
        """All that have come. With nothing to do, it waits a little for the first."""
        waits = self.scheduler.is_idle
        with suppress(Empty):
            while True:
                order, waits = self.orders.get(waits, _IDLE_SECONDS), False
                yield from order if isinstance(order, list) else [order]
