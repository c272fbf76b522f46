"""A choice's text, token by token. Imports no torch."""

from collections.abc import Sequence

from snakelm.infer.streaming import settled
from snakelm.models.prompting import Prompting, common_length


class Detokenizer:
    """It decodes only the last few tokens, and holds back what the next one may change."""

    def __init__(self, prompting: Prompting, prompt: Sequence[int]) -> None:
        self._prompting, self._silent = prompting, prompting.silent_ids
        # Alone, the first token might lose the space before it.
        self._ids = [token for run in prompting.arrange(prompt, [], False) for token in run.ids]
        self._done = len(self._ids)

    def add(self, token: int) -> str:
        if token not in self._silent:
            self._ids.append(token)
        tokenizer = self._prompting.tokenizer
        return self._take(len(tokenizer.settled(self._ids) if tokenizer else self._ids), False)

    def finish(self) -> str:
        return self._take(len(self._ids), True)

    def _take(self, count: int, is_final: bool) -> str:
        if count <= self._done:
            return ""
        before, text = (self._prompting.decode(self._ids[:n]) for n in (self._done, count))
        if not (is_final or (text == settled(text) and text != before)):
            return ""
        piece = text[common_length(text, before) :]
        # It is the context of what follows, unless it is blank: SentencePiece would strip that.
        dropped = self._done if piece.strip() else 0
        self._ids, self._done = self._ids[dropped:], count - dropped
        return piece


def token_text(prompting: Prompting, token: int) -> str:
    """With the space before it, which SentencePiece drops from the first token of a text."""
    text = prompting.spell([token])
    return f" {text}" if prompting.spell([token, token]) == f"{text} {text}" else text


class Stops:
    """It passes text on up to the first stop string, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.is_met = stops, "", False

    def add(self, piece: str, is_final: bool = False) -> str:
        text = self._held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.is_met = "", True
            return text[: min(places)]
        begun = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._stops))
        cut = len(text) if is_final else next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]
