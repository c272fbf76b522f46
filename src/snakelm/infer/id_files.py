"""FasterTransformer's files of token ids: `start_ids.csv`, the word lists and `out`."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.tracking.records import GeneratedText


def read_lines(path: Path) -> list[str]:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Check that this is the right file.") from None


def read_ids(path: Path) -> list[list[int]]:
    """A sequence on each line, as ids with commas or spaces between them."""
    if not (rows := _read_rows(path)):
        raise UserError(f"{path} holds no ids. Write one sequence a line, as in 464, 3162.")
    return rows


def read_phrases(path: Path) -> list[list[int]]:
    """One line with the ids of all phrases, and one with where each ends, padded with -1."""
    rows = _read_rows(path)
    if not rows:
        return []
    cuts = [0, *(offset for offset in rows[-1] if offset != -1)]
    if len(rows) != 2 or any(not start < stop <= len(rows[0]) for start, stop in pairwise(cuts)):
        raise UserError(
            f"{path} should have two lines: the ids of all phrases, and then the rising offsets at "
            "which they end. The phrases 7 8 and 9 are 7,8,9 above 2,3,-1."
        )
    return [rows[0][start:stop] for start, stop in pairwise(cuts)]


def write_out(path: Path, samples: Iterable[GeneratedText]) -> None:
    lines = (sample.prompt_ids + sample.completion_ids for sample in samples)
    write_text(path, "".join(" ".join(map(str, ids)) + "\n" for ids in lines))


def _read_rows(path: Path) -> list[list[int]]:
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        words = line.replace(",", " ").split()
        for word in words:
            if not re.fullmatch(r"-?\d{1,18}", word):
                raise UserError(
                    f"{path}, line {number}: {word[:20]!r} is not a token id. Write whole numbers, "
                    "as in 464, 3162."
                )
        if words:
            rows.append([int(word) for word in words])
    return rows
