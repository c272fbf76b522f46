"""A text as the windows that one model scores. Imports no torch."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from snakelm.core.errors import UserError
from snakelm.data.tokens.indexed import TokenFile
from snakelm.data.tokens.packing import Conversations
from snakelm.evaluate.texts import TokenText
from snakelm.models.architecture import Architecture, EncoderDecoder, Ids, Window
from snakelm.models.prompting import Prompting


class Document(NamedTuple):
    """Or a pair, or a conversation."""

    windows: Iterable[Window]
    count_bytes: Callable[[], int] = lambda: 0  # of what they score, as UTF-8


class WindowedText:
    def __init__(
        self, text: TokenText, architecture: Architecture, prompting: Prompting, window: int
    ) -> None:
        self.text, self.window = text, window
        self._architecture, self._prompting = architecture, prompting
        self.is_whole = True  # known once it has been read
        if text.unit != "documents" and architecture.config.has_encoder != (text.unit == "pairs"):
            lack = "has an encoder" if architecture.config.has_encoder else "has no encoder"
            raise UserError(
                f"a {architecture.config.family} model {lack}, so it cannot score {text.unit}. "
                "Give it plain documents."
            )

    @property
    def scored(self) -> str:
        if self.text.unit == "pairs":
            return "each token of a target, and the end token, given the source"
        is_chat = self.text.unit == "conversations"
        return ("in the assistant's turns, " if is_chat else "") + self._architecture.scored

    @property
    def has_bytes(self) -> bool:
        """Whether the scored tokens spell the text. With no opening, the first is not scored."""
        is_spelt = self.text.unit == "documents" and self._architecture.scores_whole_text
        return bool(is_spelt and self._prompting.tokenizer and self._prompting.opening)

    def bytes_of(self, ids: Ids) -> int:
        return len(self._prompting.spell(np.asarray(ids).tolist()).encode())

    def __iter__(self) -> Iterator[Document]:
        tokens, numbers = self.text.open()
        room, left = self.text.max_tokens or sys.maxsize, self.text.max_documents or sys.maxsize
        for number, parts in zip(numbers, self._read(tokens, numbers), strict=True):
            if not (size := sum(map(len, parts))):
                continue
            if room <= 0 or not left:
                self.is_whole = False
                return
            for part in filter(len, parts):
                tokens.check_ids(part, self._architecture.vocab_size)
            if self.text.unit == "documents":
                yield self._document(number, parts[0], room)
            else:
                make = self._pair if self.text.unit == "pairs" else self._conversation
                yield Document(make(*parts))
            room, left = room - size, left - 1

    def _read(self, tokens: TokenFile, numbers: range) -> Iterator[list[np.ndarray]]:
        if self.text.unit == "pairs":
            return ([tokens[2 * number], tokens[2 * number + 1]] for number in numbers)
        if self.text.unit == "conversations":
            return map(Conversations(tokens, self.window, cuts=False).turns, numbers)
        return ([self._without_start_and_end(tokens[number])] for number in numbers)

    def _without_start_and_end(self, ids: np.ndarray) -> np.ndarray:
        if self.text.text_bytes is not None:
            return ids
        prompting, tokenizer = self._prompting, self._prompting.tokenizer
        if (opening := prompting.opening) and ids[: len(opening)].tolist() == opening:
            ids = ids[len(opening) :]
        ends = {tokenizer.end_id} if tokenizer and tokenizer.has_end else set()
        return ids[:-1] if len(ids) and int(ids[-1]) in ends | prompting.silent_ids else ids

    def _document(self, number: int, ids: np.ndarray, room: int) -> Document:
        known = self.text.text_bytes
        if len(ids) > room:
            ids, known, self.is_whole = ids[:room], None, False
        windows = self._architecture.windows(self._prompting.opening, ids, self.window)
        if not self.has_bytes:
            return Document(windows)
        return Document(windows, (lambda: known[number]) if known else partial(self.bytes_of, ids))

    def _pair(self, source: np.ndarray, target: np.ndarray) -> Iterator[Window]:
        assert isinstance(self._architecture, EncoderDecoder)
        end = self._architecture.end_id
        yield Window([*source[: self.window - 1].tolist(), end], [*target.tolist(), end])

    def _conversation(self, *turns: np.ndarray) -> Iterator[Window]:
        for at in range(1, len(turns), 2):
            yield from self._architecture.windows(
                np.concatenate(turns[:at]), turns[at], self.window
            )
