"""Filling blanks. A line is the context, and then `sop` and a filling for each blank in turn."""

import re
from collections.abc import Sequence
from itertools import dropwhile, groupby, pairwise, takewhile
from typing import TYPE_CHECKING

from snakelm.models.glm.markers import Markers
from snakelm.models.prompting import Prefix, Prompting, Run, without

if TYPE_CHECKING:
    from snakelm.tokenizers.tokenizer import AnyTokenizer

# The space before a blank belongs to the filling's first token, as it did in training.
_WRITTEN_BLANK = re.compile(r" *(\[[gs]?MASK\])")


class BlankFilling(Prompting):
    def __init__(self, vocab_size: int, tokenizer: "AnyTokenizer | None", markers: Markers) -> None:
        super().__init__(vocab_size, tokenizer)
        self._markers = markers
        self._blanks = {markers.mask: "[MASK]", markers.gmask: "[gMASK]", markers.smask: "[sMASK]"}
        self.end_ids |= {markers.eop, markers.eos}
        self.reserved_ids |= set(range(markers.mask, vocab_size))

    def encode(self, text: str) -> list[int]:
        assert self.tokenizer is not None
        written = {name: [token] for token, name in self._blanks.items()}
        parts = _WRITTEN_BLANK.split(text)
        return [
            token for part in parts for token in written.get(part) or self.tokenizer.encode(part)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return super().decode(ids)
        return "".join(
            "".join(map(self._blanks.__getitem__, run)) if is_blank else self.tokenizer.decode(run)
            for is_blank, run in groupby(ids, self._blanks.__contains__)
        )

    def prepare(self, ids: Sequence[int]) -> list[int]:
        markers = self._markers
        context, *fillings = self._split(ids)
        blanks = self._count_blanks(context)
        if len(fillings) > blanks:
            raise ValueError(
                f"has a sop ({markers.sop}) with no blank before it to fill. End it in "
                f"{markers.gmask}, {markers.sop}, or leave the markers out."
            )
        if fillings:
            return list(ids)
        if not blanks:
            context.append(markers.gmask)
        if context[-1] not in (*self._blanks, markers.eos):
            context.append(markers.eos)
        return [*context, markers.sop]

    def prefix(self, line: Sequence[int]) -> Prefix:
        context, *filled, begun = self._split(line)
        context = [token for run in self._fill(context, filled) for token in run.ids]
        place = next(i for i, token in enumerate(context) if token in self._blanks)
        position = None if context[place] == self._markers.gmask else place
        return Prefix([*context, self._markers.sop, *begun], len(context), position)

    def prefix_of_text(self, ids: Sequence[int]) -> Prefix:
        return Prefix([*ids, self._markers.gmask, self._markers.sop], len(ids) + 1)

    def next_pass(self, line: Sequence[int]) -> list[int]:
        context, *fillings = self._split(line)
        return [self._markers.sop] if len(fillings) < self._count_blanks(context) else []

    def arrange(self, prompt: Sequence[int], completion: Sequence[int], final: bool) -> list[Run]:
        context, *fillings = self._split([*prompt, *completion])
        runs = self._fill(context, fillings)
        if not final:
            runs.pop()
        return [Run(without(run.ids, [self._markers.eos]), run.generated) for run in runs]

    def read_line(self, line: Sequence[int]) -> str:
        return self.text(line, []) if self._markers.sop in line else super().read_line(line)

    def _split(self, line: Sequence[int]) -> list[list[int]]:
        """The context, and then each filling."""
        sops = [i for i, token in enumerate(line) if token == self._markers.sop]
        return [list(line[after + 1 : stop]) for after, stop in pairwise([-1, *sops, len(line)])]

    def _count_blanks(self, context: Sequence[int]) -> int:
        return sum(token in self._blanks for token in context)

    def _fill(self, context: list[int], fillings: Sequence[Sequence[int]]) -> list[Run]:
        """Put each filling in the place of a blank. The last run is the rest of the context."""
        runs, rest = [], context
        for filling in fillings:
            place = next((i for i, token in enumerate(rest) if token in self._blanks), len(rest))
            # FasterTransformer pads a short prompt with the end id, and writes on after the end.
            unpadded = dropwhile(self.end_ids.__contains__, filling)
            text = takewhile(lambda token: token not in self.end_ids, unpadded)
            runs += [Run(rest[:place], False), Run(without(list(text), self._blanks), True)]
            rest = rest[place + 1 :]
        return [*runs, Run(rest, False)]
