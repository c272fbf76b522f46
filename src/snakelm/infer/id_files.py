"""FasterTransformer's files of token ids: `start_ids.csv`, the word lists and `out`."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.tracking.records import GeneratedText
from snakelm.typed import LIST_BYTES, read_typed

# As a spreadsheet or Python writes them: "464";"3162", or [464, 3162].
_WORD = re.compile(r"""[^\s,;"\[\]\N{FULLWIDTH COMMA}]+""")
_ID = re.compile(r"-?\d{1,18}")


def read_lines(path: Path) -> list[str]:
    return read_typed(path, LIST_BYTES).split("\n")


def read_ids(path: Path) -> list[list[int]]:
    """A sequence on each line, as ids with commas or spaces between them."""
    return list(read_ids_by_line(path).values())


def read_ids_by_line(path: Path) -> dict[int, list[int]]:
    if not (rows := _read_rows(path)):
        raise UserError(f"{path} holds no ids. Write one sequence a line, as in 464, 3162.")
    return rows


def read_phrases(path: Path) -> list[list[int]]:
    """One line with the ids of all phrases, and one with where each ends, padded with -1."""
    by_line = _read_rows(path)
    if not (rows := list(by_line.values())):
        return []
    cuts = [0, *(offset for offset in rows[-1] if offset != -1)]
    if len(rows) != 2 or any(not start < stop <= len(rows[0]) for start, stop in pairwise(cuts)):
        raise UserError(
            f"{path}, line {list(by_line)[:3][-1]}: the file should have two lines: the ids of all "
            "phrases, and then the rising offsets at which they end. The phrases 7 8 and 9 are "
            "7,8,9 above 2,3,-1."
        )
    return [rows[0][start:stop] for start, stop in pairwise(cuts)]


def write_out(path: Path, samples: Iterable[GeneratedText]) -> None:
    lines = (sample.prompt_ids + sample.completion_ids for sample in samples)
    write_text(path, "".join(" ".join(map(str, ids)) + "\n" for ids in lines))


def _read_rows(path: Path) -> dict[int, list[int]]:
    """By line."""
    rows: dict[int, list[int]] = {}
    for number, line in enumerate(read_lines(path), 1):
        for match in _WORD.finditer(line):
            if not _ID.fullmatch(word := match[0]):
                raise UserError(
                    f"{path}, line {number}: {word[:20]!r} is not a token id. Write whole numbers, "
                    "as in 464, 3162, with no header."
                )
            rows.setdefault(number, []).append(int(word))
    return rows
