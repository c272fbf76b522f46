"""Which slots of the KV cache are in use, and the prefix cache. Imports no torch."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

_Key = tuple[Hashable, int]  # the slot before, or else the root; and a token


class Slots:
    """A slot holds one token's keys and values. Sequences that begin alike share their slots.

    A released slot can be found again until its room is needed. The one unused for longest goes
    first, and a sequence's go from its end. So a slot outlives every key that names it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(count))
        self._users: Counter[int] = Counter()
        self._by_key: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, root: Hashable, tokens: Sequence[int]) -> list[int]:
        """The slots of as many of the first tokens as are cached. `root` must be no integer."""
        found: list[int] = []
        for token in tokens:
            if (slot := self._by_key.get((found[-1] if found else root, token))) is None:
                break
            found.append(slot)
        return found

    def claim(self, found: Sequence[int], count: int) -> list[int] | None:
        """Those that were found, and new ones up to `count`. None if there is no room yet."""
        idle = [slot for slot in found if slot in self._free]
        if count - len(found) > len(self._free) - len(idle):
            return None
        for slot in idle:
            del self._free[slot]
        new = sorted(self._free.popitem(last=False)[0] for _ in range(count - len(found)))
        for slot in new:
            if (key := self._key_of.pop(slot, None)) and self._by_key.get(key) == slot:
                del self._by_key[key]
        self._users.update(claimed := [*found, *new])
        return claimed

    def remember(self, root: Hashable, tokens: Sequence[int], slots: Sequence[int]) -> None:
        """That these slots hold the first tokens of a sequence."""
        for before, token, slot in zip([root, *slots], tokens, slots, strict=False):
            self._key_of[slot] = before, token
            self._by_key[before, token] = slot

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._users[slot]
                self._free[slot] = None
                self._free.move_to_end(slot, last=slot in self._key_of)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._by_key.clear()
        self._key_of.clear()
