"""The quality rules of Gopher (Rae et al., 2021, appendix A.1.1), for any language."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse

from snakelm.data.cleaning.words import UNSPACED, WHOLE_WORD

RULES = (
    TOO_SHORT := "under 50 words",
    TOO_LONG := "over 100,000 words",
    WORD_LENGTH := "mean word length outside 3 to 10",
    SYMBOLS := "many hash signs or ellipses",
    BULLETS := "over 90% of lines are bullets",
    CUT_LINES := "over 30% of lines end in an ellipsis",
    FEW_LETTERS := "over 20% of words have no letter",
    NO_STOP_WORDS := "no stop words",
)
_FEWEST_WORDS, _MOST_WORDS = 50, 100_000
_STOP_WORDS = frozenset(["the", "be", "to", "of", "and", "that", "have", "with"])
_LONGEST_STOP_WORD = 4
_FOREIGN_SHARE = 0.02  # of words with a letter beyond ASCII, below which a text may be English
_BULLETS = tuple("-*\u2022\u2023\u2043\u00b7\u25a0\u25aa\u25c6\u25cb\u25cf\u25e6\u30fb")
_ELLIPSIS = re.compile("\\.{3,}|\u2026+")  # Chinese writes it twice
_LETTER = re.compile(r"[^\W\d_]")
_FOREIGN_LETTER = re.compile(r"[^\W\d\x00-\x7f]")
_ANY_UNSPACED = re.compile("|".join(script.pattern for script in UNSPACED.values()))


def broken_rule(text: str) -> str | None:
    """The first of `RULES` that it breaks."""
    words = text.split(maxsplit=_MOST_WORDS)
    foreign = [*filter(_FOREIGN_LETTER.search, filterfalse(str.isascii, words))]
    count = len(words) + _further_words(foreign)
    if not _FEWEST_WORDS <= count <= _MOST_WORDS:
        return TOO_SHORT if count < _FEWEST_WORDS else TOO_LONG
    may_be_english = len(foreign) < _FOREIGN_SHARE * len(words) and count < 2 * len(words)
    if may_be_english and not 3 <= len("".join(words)) / len(words) <= 10:
        return WORD_LENGTH
    ellipses = len(_ELLIPSIS.findall(text)) if "..." in text or "\u2026" in text else 0
    if max(text.count("#"), ellipses) > 0.1 * count:
        return SYMBOLS
    lines = [*filter(None, map(str.strip, text.splitlines()))]
    if sum(line.startswith(_BULLETS) for line in lines) > 0.9 * len(lines):
        return BULLETS
    if ellipses and sum(line.endswith(("...", "\u2026")) for line in lines) > 0.3 * len(lines):
        return CUT_LINES
    if len([*filterfalse(_LETTER.search, filterfalse(str.isalpha, words))]) > 0.2 * count:
        return FEW_LETTERS
    return NO_STOP_WORDS if may_be_english and not _has_stop_words(words) else None


def _further_words(words: Sequence[str]) -> float:
    """What spaces set apart may be many words of a script that has none between them."""
    unspaced = [*filter(_ANY_UNSPACED.search, words)]
    text = "".join(unspaced)
    weight = sum(each * len("".join(script.findall(text))) for each, script in UNSPACED.items())
    return max(0, weight / WHOLE_WORD - len(unspaced))


def _has_stop_words(words: Sequence[str]) -> bool:
    """Two of Gopher's, or else a short word that recurs, as those of any language do."""
    if len(_STOP_WORDS.intersection(words)) >= 2:
        return True
    short = Counter(w.lower() for w in words if len(w) <= _LONGEST_STOP_WORD and w.isalpha())
    return len(_STOP_WORDS & short.keys()) >= 2 or max(short.values(), default=0) > 1
