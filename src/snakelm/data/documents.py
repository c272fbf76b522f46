"""The documents of a corpus: a column of its records, and the whole of each text file."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from snakelm.console import warn
from snakelm.data.charsets import Text
from snakelm.data.compression import Advance
from snakelm.data.fields import Fields
from snakelm.data.formats import format_of
from snakelm.data.markers import CorpusFile, total_bytes
from snakelm.data.reading import Reading, Tally, shard_portions
from snakelm.data.records import read_records

_NOTES = ("readme", "license", "licence", "changelog")
_FILES_SAMPLED = 20


def read_documents(
    file: CorpusFile,
    key: str,
    advance: Advance | None = None,
    reading: Reading | None = None,
    tally: Tally | None = None,
) -> Iterator[str]:
    """Each document's text, empty ones too. `key` is the column that holds it."""
    return _read([file], _fields(key, reading, tally), 0, 1, advance)


def read_shard(
    files: Sequence[CorpusFile],
    key: str,
    index: int,
    count: int,
    advance: Advance | None = None,
    reading: Reading | None = None,
    tally: Tally | None = None,
) -> Iterator[str]:
    """Shards 0 to `count` - 1, one after another, are exactly the documents of `files`."""
    fields = _fields(key, reading, tally)
    yield from _read(files, fields, index, count, advance)
    if index == 0:
        _doubt_notes(files, fields)
    fields.tally.log_files()


def _fields(key: str, reading: Reading | None, tally: Tally | None) -> Fields:
    return Fields({"data.text_key or --json-keys": key}, reading or Reading(), tally or Tally())


def _doubt_notes(files: Sequence[CorpusFile], fields: Fields) -> None:
    """A README among files of records is seldom meant for training."""

    def is_text(file: CorpusFile) -> bool:
        text = Text(file, fields.reading.encoding)
        return format_of(text, fields.names, fields.reading.format) == "text"

    notes = [file for file in files if PurePath(file.name).stem.lower() in _NOTES]
    if notes and not all(map(is_text, files[:: len(files) // _FILES_SAMPLED + 1])):
        for file in filter(is_text, notes):
            fields.tally.doubt(
                file.name,
                "read as a document, though it lies among files of records. To leave it out, "
                "narrow data.members, or use a glob in data.source or --input",
            )


def _read(
    files: Sequence[CorpusFile], fields: Fields, index: int, count: int, advance: Advance | None
) -> Iterator[str]:
    unreported = 0

    def report(size: int) -> None:  # readers run ahead, and some start before their portion
        nonlocal unreported
        size = min(size, unreported)
        unreported -= size
        if advance:
            advance(size)

    for file, portion in shard_portions(files, index, count):
        unreported = len(portion.of(total_bytes([file])))
        before, kept = fields.tally.dropped.copy(), 0
        for record in read_records(file, fields, report, portion):
            kept += 1
            yield record[0]
        report(unreported)
        if (dropped := fields.tally.dropped - before).total() > kept:
            warn(
                f"{file.name}: skipped {dropped.total():,} of the {dropped.total() + kept:,} "
                f"records read, mostly for: {dropped.most_common(1)[0][0]}. Check the file."
            )
