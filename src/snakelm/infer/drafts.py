"""Drafts for speculative decoding, from the text's own n-grams. Imports no torch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice

_SHORTEST, _LONGEST = 3, 16  # matches. Below the first, a draft is too often wrong to pay
_MOST_CANDIDATES = 16
# By the shortest match that earns it. With the token before, each fills a graph's batch.
_DRAFT_LENGTHS = {8: 7, 5: 3, _SHORTEST: 1}


class NgramDrafts:
    """If the text's last tokens have come before, it expects what followed them then."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens: list[int] = []
        self._followers: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # their places
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        self._followers[tuple(self._tokens[-_SHORTEST:])].append(len(self._tokens))
        self._tokens.append(token)

    def draft(self, most: int) -> list[int]:
        """After the longest match, and of those the latest. A longer one earns a longer draft."""
        places = self._followers.get(tuple(self._tokens[-_SHORTEST:]))
        if not places:
            return []
        match, place = max((self._match(place), place) for place in places[-_MOST_CANDIDATES:])
        length = next(length for shortest, length in _DRAFT_LENGTHS.items() if match >= shortest)
        return list(islice(cycle(self._tokens[place : place + length]), min(length, most)))

    def _match(self, place: int) -> int:
        """How many of the tokens before `place` are the text's last."""
        tokens, most = self._tokens, min(place, _LONGEST)
        return next((n for n in range(most) if tokens[place - 1 - n] != tokens[-1 - n]), most)
