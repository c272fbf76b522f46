"""How a family is prompted, and how its output reads. Imports no torch.

A *line* is a prompt's ids followed by everything generated for it, as in an `out` file.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from snakelm.data.tokenizer import AnyTokenizer


class Prefix(NamedTuple):
    """What the model reads before it writes."""

    ids: list[int]
    context: int = 0  # how many of them see each other both ways
    position: int | None = None  # of every token after the context. None counts on
    source: tuple[int, ...] = ()  # what an encoder reads first


class Run(NamedTuple):
    """A stretch of the finished text."""

    ids: list[int]
    generated: bool


class Prompting:
    """Continuing a text from left to right. A family with other rules overrides these."""

    def __init__(self, vocab_size: int, tokenizer: "AnyTokenizer | None") -> None:
        self.vocab_size, self.tokenizer = vocab_size, tokenizer
        self.end_ids = {tokenizer.end_id} if tokenizer else set()
        # Ids that are never generated, unless they are end ids. Some formats keep the padding.
        self.reserved_ids = set(range(tokenizer.vocab_size, vocab_size)) if tokenizer else set()

    def encode(self, text: str) -> list[int]:
        """An empty prompt is the end token, which comes before every document in training."""
        assert self.tokenizer is not None
        return self.tokenizer.encode(text) or [self.tokenizer.end_id]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def prepare(self, ids: Sequence[int]) -> list[int]:
        """A prompt with any markers that it lacks. A ValueError says what is wrong with it."""
        return list(ids)

    def prefix(self, line: Sequence[int]) -> Prefix:
        """What to read in order to go on with `line`."""
        return Prefix(list(line))

    def next_pass(self, line: Sequence[int]) -> list[int]:
        """The ids that begin a further pass, once one has ended. Empty if the line is finished."""
        return []

    def arrange(self, prompt: Sequence[int], completion: Sequence[int], final: bool) -> list[Run]:
        """The text in reading order. Unless `final`, up to the token that was generated last."""
        given = [] if len(prompt) == 1 and prompt[0] in self.end_ids else list(prompt)
        return [Run(given, False), Run(without(completion, self.end_ids), True)]

    def text(self, prompt: Sequence[int], completion: Sequence[int], final: bool = True) -> str:
        runs = self.arrange(prompt, completion, final)
        return self.decode([token for run in runs for token in run.ids])

    def spans(self, prompt: Sequence[int], completion: Sequence[int]) -> list[tuple[str, bool]]:
        """The text in pieces, each with whether it was generated."""
        runs = [run for run in self.arrange(prompt, completion, True) if run.ids]
        ids = [token for run in runs for token in run.ids]
        # Decoded alone, a run may lose the space before it, or half of a character.
        text = self.decode(ids)
        stops = accumulate(len(run.ids) for run in runs)
        cuts = accumulate((_agreement(text, self.decode(ids[:n])) for n in stops), max)
        return [
            (text[start:stop], run.generated)
            for run, (start, stop) in zip(runs, pairwise([0, *cuts]), strict=True)
        ]

    def read_prompt(self, ids: Sequence[int]) -> str:
        """The text of a prompt that was given as ids."""
        return self.text(ids, [])

    def read_line(self, line: Sequence[int]) -> str:
        """The text of a line of an `out` file, which may be padded with end ids."""
        return self.decode(without(line, self.end_ids))


def without(ids: Sequence[int], unwanted: Collection[int]) -> list[int]:
    return [token for token in ids if token not in unwanted]


def _agreement(text: str, start: str) -> int:
    """How many characters the two begin with in common."""
    differences = (i for i, (a, b) in enumerate(zip(text, start, strict=False)) if a != b)
    return next(differences, min(len(text), len(start)))
