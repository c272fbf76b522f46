"""What every format does with a record: take its texts, or say what is wrong with it."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from snakelm.data.reading import Reading, Tally
from snakelm.errors import UserError

# Each column's name, by the setting that chose it.
Columns = dict[str, str]
Texts = tuple[str, ...]

_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_WORDS = {"None": "null", "True": "true", "False": "false"}


class BadRecord(Exception):
    """A fault that ends with its record. The reader knows where that is."""

    def __init__(self, reason: str, problem: str, remedy: str = "Mend or remove it") -> None:
        self.reason, self.problem, self.remedy = reason, problem, remedy


@dataclass(frozen=True)
class Fields:
    columns: Columns
    reading: Reading
    tally: Tally
    null_is_empty: bool = False

    @property
    def names(self) -> list[str]:
        return list(self.columns.values())

    def texts(self, record: Mapping[str, object]) -> Texts:
        """Values that are bytes are read as UTF-8."""
        self._require(record)
        return tuple([self._text(name, record[name]) for name in self.columns.values()])

    def mended(self, texts: Texts) -> Texts:
        return tuple([self._mended(text) for text in texts])

    def check_header(self, place: str, present: Collection[str]) -> None:
        try:
            self._require(present)
        except BadRecord as bad:
            raise UserError(f"{place}: {bad.problem}. {bad.remedy}.") from None
        for name in self.names:
            if list(present).count(name) > 1:
                raise UserError(f"{place}: two columns are called {name!r}. Rename one.")

    def reject(self, place: str, bad: BadRecord) -> None:
        """Stop, or in the skip mode count the record as dropped."""
        if not self.reading.skip_bad_records:
            raise UserError(
                f"{place}: {bad.problem}. {bad.remedy}. To leave such records out, set "
                "data.bad_records: skip or pass --skip-bad-records."
            ) from None
        self.tally.dropped[bad.reason] += 1
        self.tally.examples.setdefault(bad.reason, f"{place}: {bad.problem}")

    def _require(self, present: Collection[str]) -> None:
        for setting, name in self.columns.items():
            if name not in present:
                listed = [key[:60] for key in list(present)[:50]]
                problem = f"no column {name!r} among {listed}"
                raise BadRecord("missing column", problem, f"Name one with {setting}")

    def _text(self, name: str, value: object) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, bytes):
            try:
                return value.decode("utf-8", "surrogatepass")
            except UnicodeDecodeError:
                raise self.undecodable() from None
        if value is None and self.null_is_empty:
            return ""
        shown = reprlib.repr(value)[:60]
        raise BadRecord(
            "null" if value is None else "not a string",
            f"{name!r} should be a string, not {_JSON_WORDS.get(shown, shown)}",
            "Mend the record, or name another column",
        )

    def _mended(self, text: str) -> str:
        if text.isascii() or not _SURROGATE.search(text):
            return text
        # Java and MySQL write the halves of a pair one by one.
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        text, count = _SURROGATE.subn("\ufffd", text)
        self.tally.replaced_surrogates += count
        return text

    def undecodable(self) -> BadRecord:
        named = self.reading.encoding
        return BadRecord(
            "wrong encoding",
            f"neither Unicode nor {named}" if named else "not UTF-8",
            "Name the file's encoding with data.encoding or --encoding: gb18030 for Chinese, "
            "cp1252 for Western European text",
        )
