"""Text as it is generated. Imports no torch."""

from collections.abc import Callable, Sequence

from snakelm.models.prompting import Prompting

SEPARATOR = "\n\n"  # between the texts of two prompts


class Streamer:
    """Writes the texts in order. The rest of a batch follows when the first has ended."""

    def __init__(
        self, prompts: Sequence[list[int]], prompting: Prompting, write: Callable[[str], None]
    ) -> None:
        self._prompts, self._prompting, self._write = prompts, prompting, write
        self._row = self._written = 0

    def __call__(self, completions: Sequence[list[int]], finished: Sequence[bool]) -> None:
        while (row := self._row) < len(self._prompts):
            text = self._prompting.text(self._prompts[row], completions[row], finished[row])
            if not finished[row]:
                text = settled(text)
            elif row + 1 < len(self._prompts):
                text += SEPARATOR
            if news := text[self._written :]:
                self._write(news)
                self._written = len(text)
            if not finished[row]:
                return
            self._row, self._written = row + 1, 0


def settled(text: str) -> str:
    """The next token may complete a character, or the <n> that is icetk's line break."""
    return text.removesuffix("<n").removesuffix("<").rstrip("\ufffd")


def print_now(text: str) -> None:
    print(text, end="", flush=True)
