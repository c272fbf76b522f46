"""What may be generated next, and what ends a sequence. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from snakelm.config import InferenceConfig
from snakelm.data.tokenizer import AnyTokenizer
from snakelm.errors import UserError
from snakelm.infer.id_files import read_phrases
from snakelm.infer.prompts import check_ids
from snakelm.models.prompting import Prompting


@dataclass(frozen=True)
class Rules:
    prompting: Prompting
    stop_words: Sequence[str] = ()
    stop_phrases: Sequence[list[int]] = ()
    bad_phrases: Sequence[list[int]] = ()

    @classmethod
    def of(cls, settings: InferenceConfig, prompting: Prompting) -> "Rules":
        stop_phrases = _read(settings.stop_words_csv, prompting)
        bad_phrases = _read(settings.bad_words_csv, prompting)
        if tokenizer := prompting.tokenizer:
            bad_phrases += (ids for word in settings.bad_words for ids in _forms(word, tokenizer))
        elif settings.stop_words or settings.bad_words:
            raise UserError(
                "stop words and bad words need a tokenizer, and the model has none. Name one with "
                "--tokenizer, or give their ids with --stop-words-csv and --bad-words-csv."
            )
        rules = cls(prompting, settings.stop_words, stop_phrases, bad_phrases)
        if len(rules.never) == prompting.vocab_size:
            raise UserError("the bad words rule out every token. Give fewer.")
        return rules

    @property
    def never(self) -> set[int]:
        """The ids that are ruled out everywhere."""
        bad = {phrase[0] for phrase in self.bad_phrases if len(phrase) == 1}
        return (self.prompting.reserved_ids - self.prompting.end_ids) | bad

    def ruled_out_after(self, sequence: list[int]) -> Iterator[int]:
        """The ids that would complete a bad phrase of several."""
        for *start, last in self.bad_phrases:
            if start and sequence[-len(start) :] == start:
                yield last

    def ends(self, completion: list[int]) -> bool:
        """Whether its newest token ends it."""
        if completion[-1] in self.prompting.end_ids:
            return True
        if any(completion[-len(phrase) :] == phrase for phrase in self.stop_phrases):
            return True
        # Words are sought in the text, since many runs of ids spell the same. A token has a byte
        # at least, and one more keeps the space that some tokenizers drop from the first.
        return any(
            word in self.prompting.decode(completion[-len(word.encode(errors="replace")) - 1 :])
            for word in self.stop_words
        )


def _forms(word: str, tokenizer: AnyTokenizer) -> Iterator[list[int]]:
    """A word has other ids after a space than at the start of a line."""
    for ids in map(tokenizer.encode, (word, f" {word}")):
        if ids and not tokenizer.decode(ids[:1]):  # the space that SentencePiece puts before a text
            ids = ids[1:]
        if ids:
            yield ids


def _read(path: str | None, prompting: Prompting) -> list[list[int]]:
    phrases = read_phrases(Path(path)) if path else []
    for number, phrase in enumerate(phrases, 1):
        check_ids(phrase, prompting.vocab_size, f"phrase {number} of {path}")
    return phrases
