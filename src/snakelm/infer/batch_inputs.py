"""The tokens of one step, from any sequences, as the numbers that a device needs. On the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snakelm.models.prompting import Prefix

# The columns of `token_rows`. The slots of the token's whole sequence follow, from SEEN on.
ID, POSITION, SLOT, SOURCE_LENGTH, INDEX, SEEN = range(6)


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    ids: list[int]
    slots: np.ndarray  # of the sequence's source, and of its tokens up to the last of these
    prefix: Prefix
    logits: int  # of how many of the last tokens
    by_token: bool = True  # each attends by itself. Otherwise they are a chunk of a prompt
    encodes: bool = False  # the source is fed too

    @property
    def indices(self) -> range:
        """Into `slots`."""
        return range(len(self.slots) - len(self.ids), len(self.slots))

    @property
    def is_generated(self) -> bool:
        """Then its tokens attend by themselves, and all their logits are wanted."""
        return len(self.slots) > len(self.prefix.source) + len(self.prefix.ids)


def token_rows(spans: Sequence[Span], rows: int, width: int, spare_slot: int) -> np.ndarray:
    """A row for each token, with room for `width` slots. Further rows touch only `spare_slot`.

    Even what a token does not see is a slot of its own sequence, since a masked NaN would spread.
    """
    table, row = np.empty((rows, SEEN + width), np.int64), 0
    for span in spans:
        slots, prefix = span.slots, span.prefix
        for token, index in zip(span.ids, span.indices, strict=True):
            position = prefix.position_of(index)
            table[row, :SEEN] = token, position, slots[index], len(prefix.source), index
            table[row, SEEN:] = slots[0]
            table[row, SEEN : SEEN + index + 1] = slots[: index + 1]
            row += 1
    if row < rows:
        table[row:] = spare_slot
        table[row:, :SEEN] = 0, 0, spare_slot, 1, 1
    return table


def chunk_rows(spans: Sequence[Span]) -> np.ndarray:
    """The first three of those columns."""
    columns = (
        [span.ids, [*map(span.prefix.position_of, span.indices)], span.slots[-len(span.ids) :]]
        for span in spans
    )
    return np.concatenate([np.array(each, np.int64).T for each in columns])


def source_rows(spans: Sequence[Span], spare_slot: int) -> np.ndarray:
    """[2, sources, longest]: their ids and their slots, padded on the right."""
    sources = [span.prefix.source for span in spans]
    table = np.zeros((2, len(spans), max(map(len, sources))), np.int64)
    table[1] = spare_slot
    for row, (span, source) in enumerate(zip(spans, sources, strict=True)):
        table[:, row, : len(source)] = source, span.slots[: len(source)]
    return table
