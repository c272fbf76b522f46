"""How a family is prompted, and how its output reads. Imports no torch.

A *line* is a prompt's ids followed by everything generated for it, as in an `out` file.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from snakelm.config.generation import Generation
    from snakelm.tokenizers.tokenizer import AnyTokenizer


class Prefix(NamedTuple):
    """What the model reads before it writes."""

    ids: list[int]
    context: int = 0  # how many of them see each other both ways
    position: int | None = None  # of every token after the context. None counts on
    source: tuple[int, ...] = ()  # what an encoder reads first

    @property
    def indivisible(self) -> int:
        """How many of the first tokens, the source's included, must be read at once."""
        return len(self.source) + self.context

    def position_of(self, index: int) -> int:
        return index if self.position is None or index < self.context else self.position


class Run(NamedTuple):
    """A stretch of the finished text."""

    ids: list[int]
    generated: bool


class Prompting:
    """Continuing a text from left to right. A family with other rules overrides these."""

    def __init__(self, vocab_size: int, tokenizer: "AnyTokenizer | None") -> None:
        self.vocab_size, self.tokenizer = vocab_size, tokenizer
        # An empty prompt is the end token, which comes before every document in training.
        self._empty = [tokenizer.end_id] if tokenizer and tokenizer.has_end else []
        self.end_ids = set(self._empty)
        self._ends_with_text: set[int] = set()  # not special tokens, but such as a full stop
        # Ids that are never generated, unless they are end ids. Some formats keep the padding.
        self.reserved_ids = set(range(tokenizer.vocab_size, vocab_size)) if tokenizer else set()

    def follow(self, generation: "Generation") -> None:
        """Begin and end as a model from elsewhere says, whatever its tokenizer's end token is."""
        self.end_ids = set(generation.end_ids(self.vocab_size))
        if tokenizer := self.tokenizer:
            self._ends_with_text = self.end_ids - tokenizer.special_ids() - self.reserved_ids
        start = generation.parsed().bos_token_id
        if start is not None and 0 <= start < self.vocab_size:
            self._empty = [start]

    @property
    def silent_ids(self) -> set[int]:
        """The end ids that are left out of the text."""
        return self.end_ids - self._ends_with_text

    @property
    def opening(self) -> list[int]:
        """What a document is scored after: the start token, or else the end token."""
        return list(self.tokenizer.template.before if self.tokenizer else ()) or list(self._empty)

    def encode(self, text: str) -> list[int]:
        assert self.tokenizer is not None
        return self._in_template(self.tokenizer.encode(text)) or list(self._empty)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def spell(self, ids: Sequence[int]) -> str:
        """The text of a few ids from the middle of a line."""
        if self.tokenizer and all(token < self.tokenizer.vocab_size for token in ids):
            return self.tokenizer.spell(ids)
        return self.decode(ids)

    def prepare(self, ids: Sequence[int]) -> list[int]:
        """A prompt with any markers that it lacks. A ValueError says what is wrong with it."""
        return list(ids)

    def prefix(self, line: Sequence[int]) -> Prefix:
        """What to read in order to go on with `line`."""
        return Prefix(list(line))

    def prefix_of_text(self, ids: Sequence[int]) -> Prefix:
        """What to read in order to go on with plain text, in which no id is a marker."""
        return self.prefix(self.prepare(ids))

    def next_pass(self, line: Sequence[int]) -> list[int]:
        """The ids that begin a further pass, once one has ended. Empty if the line is finished."""
        return []

    def arrange(self, prompt: Sequence[int], completion: Sequence[int], final: bool) -> list[Run]:
        """The text in reading order. Unless `final`, up to the token that was generated last."""
        is_empty = len(prompt) == 1 and prompt[0] in {*self._empty, *self.silent_ids}
        given = [] if is_empty else self._without_template(prompt)
        return [Run(given, False), Run(without(completion, self.silent_ids), True)]

    def text(self, prompt: Sequence[int], completion: Sequence[int], final: bool = True) -> str:
        ids = [token for run in self.arrange(prompt, completion, final) for token in run.ids]
        return self.decode(self.tokenizer.settled(ids) if self.tokenizer and not final else ids)

    def spans(self, prompt: Sequence[int], completion: Sequence[int]) -> list[tuple[str, bool]]:
        """The text in pieces, each with whether it was generated."""
        runs = [run for run in self.arrange(prompt, completion, True) if run.ids]
        ids = [token for run in runs for token in run.ids]
        # Decoded alone, a run may lose the space before it, or half of a character.
        text = self.decode(ids)
        stops = accumulate(len(run.ids) for run in runs)
        cuts = accumulate((common_length(text, self.decode(ids[:n])) for n in stops), max)
        return [
            (text[start:stop], run.generated)
            for run, (start, stop) in zip(runs, pairwise([0, *cuts]), strict=True)
        ]

    def read_prompt(self, ids: Sequence[int]) -> str:
        """The text of a prompt that was given as ids."""
        return self.text(ids, [])

    def read_line(self, line: Sequence[int]) -> str:
        """The text of a line of an `out` file, which may be padded with end ids."""
        before, after = self.tokenizer.template if self.tokenizer else ((), ())
        ids = list(line)
        if before and tuple(ids[: len(before)]) == before:
            del ids[: len(before)]
        elif not before and ids[:1] == self._empty:
            del ids[:1]
        closings = (n for n in range(len(ids)) if tuple(ids[n : n + len(after)]) == after)
        if (place := next(closings, None)) is not None:
            del ids[place : place + len(after)]
        return self.decode(without(ids, self.silent_ids))

    def _in_template(self, ids: list[int]) -> list[int]:
        assert self.tokenizer is not None
        before, after = self.tokenizer.template
        return [*before, *ids, *after]

    def _without_template(self, prompt: Sequence[int]) -> list[int]:
        before, after = self.tokenizer.template if self.tokenizer else ((), ())
        ids = tuple(prompt)
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        return list(ids)


def without(ids: Sequence[int], unwanted: Collection[int]) -> list[int]:
    return [token for token in ids if token not in unwanted]


def common_length(text: str, start: str) -> int:
    """How many characters the two begin with in common."""
    differences = (i for i, (a, b) in enumerate(zip(text, start, strict=False)) if a != b)
    return next(differences, min(len(text), len(start)))
