"""Conversations in token files, and whole ones packed into samples.

The token files are ordinary ones, and serve a model of any length. Sequence 2i is a context, and
2i + 1 the answer to it. What follows a conversation's last answer has an empty one.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

import numpy as np

from snakelm.config import RunConfig
from snakelm.data.tokens.epochs import EpochOrder
from snakelm.data.tokens.indexed import TokenFile
from snakelm.kernels import IGNORED_LABEL

# Ids, and whether each is the assistant's.
Conversation = tuple[np.ndarray, np.ndarray]


class Conversations:
    """Item i is a conversation up to its last answer, as far as a sample of `length` holds it."""

    def __init__(self, tokens: TokenFile, length: int, cuts: bool) -> None:
        self.tokens, self.length, self.cuts, pieces = tokens, length, cuts, tokens.lengths
        self.firsts = np.append(0, 2 * np.flatnonzero(pieces[1::2] == 0) + 2)
        self.lengths = np.add.reduceat(pieces, self.firsts[:-1], dtype=np.int64)
        self.answer_lengths = np.add.reduceat(pieces[1::2], self.firsts[:-1] // 2, dtype=np.int64)
        # The last token that is learnt is only a label.
        self.needed = self.lengths - pieces[self.firsts[1:] - 2] - 1
        self.is_too_long = self.needed > length
        reaches_answer = pieces[self.firsts[:-1]] <= length
        self.is_kept = reaches_answer if cuts else ~self.is_too_long

    @classmethod
    def of(cls, tokens: TokenFile, run: RunConfig) -> "Conversations":
        assert run.corpus.chat is not None
        return cls(tokens, run.model.seq_length, run.corpus.chat.too_long == "cut")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Conversation:
        pieces = self.turns(number)
        is_answer = np.repeat(np.arange(len(pieces)) % 2 == 1, list(map(len, pieces)))
        return np.concatenate(pieces)[: self.length + 1], is_answer[: self.length + 1]

    def turns(self, number: int) -> list[np.ndarray]:
        """Each context and its answer, however long."""
        return [self.tokens[at] for at in range(self.firsts[number], self.firsts[number + 1] - 2)]

    def sequences(self, numbers: range) -> range:
        """Of the token files."""
        return range(self.firsts[numbers.start], self.firsts[numbers.stop])


class PackedSamples:
    """Item i is a sample. Which conversations share one follows from their lengths alone."""

    def __init__(self, conversations: Conversations, numbers: range) -> None:
        self.conversations = conversations
        kept = numbers.start + np.flatnonzero(conversations.is_kept[numbers.start : numbers.stop])
        sizes = conversations.needed[kept].clip(max=conversations.length)
        samples = best_fit_decreasing(sizes, conversations.length)
        self._members = kept[samples.argsort(kind="stable")]
        self._bounds = np.append(0, np.bincount(samples).cumsum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, sample: int) -> list[Conversation]:
        members = self._members[self._bounds[sample] : self._bounds[sample + 1]]
        return [self.conversations[number] for number in members]


class PackedOrder:
    """Item i is the sample at global position i. Empty ones fill an epoch up to `epoch_length`."""

    def __init__(self, samples: PackedSamples, seed: int, epoch_length: int) -> None:
        self.samples, self._epoch_length = samples, epoch_length
        self._order = EpochOrder(len(samples), seed)

    def __getitem__(self, position: int) -> list[Conversation]:
        epoch, place = divmod(position, self._epoch_length)
        return self.samples[self._order.sample(epoch, place)] if place < len(self.samples) else []


def best_fit_decreasing(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The bin of each size: from the largest down, each goes into the fullest that has room."""
    chosen, count = np.empty(len(sizes), np.int64), 0
    rooms: list[int] = []  # each amount that some bin has left, rising
    bins: dict[int, list[int]] = {}  # by their room
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (at := bisect_left(rooms, size)) == len(rooms):
            room, number, count = capacity, count, count + 1
        else:
            room = rooms[at]
            number = bins[room].pop()
            if not bins[room]:
                del bins[room], rooms[at]
        if room - size not in bins:
            insort(rooms, room - size)
        bins.setdefault(room - size, []).append(number)
        chosen[item] = number
    return chosen


def packed_example(conversations: Iterable[Conversation], length: int) -> dict[str, np.ndarray]:
    """Each begins at position 0 and sees no other. The padding follows as one more."""
    tokens, starts = np.zeros((2, length), np.int64)
    labels, start = np.full(length, IGNORED_LABEL, np.int64), 0
    for ids, is_answer in conversations:
        stop = start + len(ids) - 1
        tokens[start:stop] = ids[:-1]
        labels[start:stop][is_answer[1:]] = ids[1:][is_answer[1:]]
        starts[stop:] = start = stop
    positions = np.arange(length) - starts
    return {"tokens": tokens, "labels": labels, "positions": positions, "starts": starts}
