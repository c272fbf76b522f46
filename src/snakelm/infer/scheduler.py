"""Continuous batching: which tokens of which searches go into the next step."""

import sys
from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from snakelm.infer.batch_inputs import Span
from snakelm.infer.search import Search
from snakelm.infer.slots import Slots

MOST_SPECULATIVE_ROWS = 8  # of a step. With more it is compute-bound, and a wrong draft costs time


class Turn(NamedTuple):
    """A search's part in a step."""

    search: Search
    spans: list[Span]
    is_prefill: bool

    @property
    def logits(self) -> int:
        return sum(span.logits for span in self.spans)


class _Running:
    """A search, and the slots that it has for all that it may write."""

    def __init__(self, search: Search, slots: list[int]) -> None:
        self.search, self.slots, self.filled = search, slots, search.cached
        self._room = np.array(slots)
        self._beams = [self._room[: self.filled]]  # the slots of each one's tokens

    @property
    def is_prefilling(self) -> bool:
        return self.filled < len(self.search.prompt)

    def prefill(self, most: int) -> Turn:
        search, start = self.search, self.filled
        prefix, prompt = search.prefix, search.prompt
        stop = self.filled = min(len(prompt), max(start + most, prefix.indivisible + 1))
        self._beams = [self._room[:stop]]
        ids, encodes = prompt[max(start, len(prefix.source)) : stop], start < len(prefix.source)
        by_token = len(ids) == 1 or bool(prefix.source)
        logits = max(0, stop - max(start, len(prompt) - search.wanted))
        span = Span(ids, self._beams[0], prefix, logits, by_token, encodes)
        return Turn(search, [span], True)

    def decode(self, drafts: int) -> Turn:
        spans = []
        for parent, ids in self.search.continuations(drafts):
            start, self.filled = self.filled, self.filled + len(ids)
            slots = np.concatenate([self._beams[parent], self._room[start : self.filled]])
            spans.append(Span(ids, slots, self.search.prefix, len(ids)))
        self._beams = [span.slots for span in spans]
        return Turn(self.search, spans, False)

    def take_back(self, drafts: int) -> None:
        self.filled -= drafts
        self._beams = [self._room[: self.filled]]


class Scheduler:
    """Searches begin in order, each when there are slots for all that it may write.

    So none is ever preempted. A step takes in `chunk` tokens of prompts at most.
    """

    def __init__(self, slots: int, most_running: int, chunk: int | None = None) -> None:
        self.slots, self._most_running, self._chunk = Slots(slots), most_running, chunk
        self.waiting: deque[Search] = deque()
        self.running: dict[Search, _Running] = {}

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, search: Search) -> None:
        if search.slots > self.slots.count:
            raise ValueError(f"{search.slots} tokens can never fit in {self.slots.count} slots")
        self.waiting.append(search)

    def remove(self, search: Search) -> None:
        """What it has fed stays in the prefix cache."""
        if (job := self.running.pop(search, None)) is None:
            self.waiting.remove(search)
            return
        written = search.completion if search.beams == 1 else []
        self._remember(job, search.prompt + written)
        self.slots.release(job.slots)

    def schedule(self) -> list[Turn]:
        decoding = [job for job in self.running.values() if not job.is_prefilling]
        prefills = list(self._prefills())
        rows = 0 if prefills or not decoding else MOST_SPECULATIVE_ROWS // len(decoding)
        return [job.decode(max(0, rows - 1)) for job in decoding] + prefills

    def _prefills(self) -> Iterator[Turn]:
        room = self._chunk or sys.maxsize
        begun = [job for job in self.running.values() if job.is_prefilling]
        while room > 0 and (job := begun.pop(0) if begun else self._admit()):
            before = job.filled
            yield job.prefill(room)
            room -= job.filled - before
            # Already for this step, in which each layer stores all keys before it reads any.
            self._remember(job, job.search.prompt)

    def _admit(self) -> _Running | None:
        if not self.waiting or len(self.running) >= self._most_running:
            return None
        search = self.waiting[0]
        found = self.slots.find(_root(search), search.prompt[: -search.wanted])
        if len(found) < search.prefix.indivisible:
            found = []
        if (slots := self.slots.claim(found, search.slots)) is None:
            return None
        search.cached = len(found)
        self.running[self.waiting.popleft()] = job = _Running(search, slots)
        return job

    def _remember(self, job: _Running, tokens: list[int]) -> None:
        self.slots.remember(_root(job.search), tokens, job.slots[: job.filled])


def _root(search: Search) -> Hashable:
    """All that a token's keys and values depend on, besides the tokens up to it."""
    prefix = search.prefix
    # As bytes, which keep their hash.
    return repr((search.prompt[: prefix.indivisible], prefix.position)).encode()
