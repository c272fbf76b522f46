"""From what follows one `--text` to a text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snakelm.config import DataConfig
from snakelm.config.load import read_table
from snakelm.config.section import validate
from snakelm.core.console import some_of
from snakelm.core.errors import UserError
from snakelm.data.markers import CorpusFile, sole_writer
from snakelm.data.sources.fetch import fetch
from snakelm.data.sources.local import corpus_paths, local_files
from snakelm.data.sources.selection import select_corpus
from snakelm.data.sources.source import is_remote, numbered_sources, parse_remote, without_secrets
from snakelm.data.sources.unpack import unpack
from snakelm.data.store import DataStore
from snakelm.data.tokens.indexed import has_token_files
from snakelm.evaluate.texts import FileText, Text, TokenText

_KEY = "--text"


def name_of(sources: Sequence[str]) -> str:
    name = some_of([without_secrets(source) for source in sources])
    return name.encode(errors="backslashreplace").decode()  # JSON holds only Unicode


def open_text(
    sources: Sequence[str], reading: Mapping[str, Any], store: DataStore, scratch: Path
) -> Text:
    """Each is written as `data.source`, `data.dataset` or `data.prefix` is.

    `reading` has further keys of `data`. Downloads stay in `store`. Archives go to `scratch`.
    """
    parts = [_data_of(source, reading) for source in sources]
    if prefixes := list(dict.fromkeys(data.prefix for data in parts if data.prefix)):
        if prefixes[1:] or not all(source.startswith(prefixes[0]) for source in sources[1:]):
            raise UserError(f"{_KEY}: {prefixes[0]} are token files. Give them their own {_KEY}.")
        return TokenText(Path(prefixes[0]).expanduser())
    if parts[1:] and (named := next((data.dataset for data in parts if data.dataset), None)):
        raise UserError(f"{_KEY}: {named} is a data set. Give it its own {_KEY}.")
    packed = list(dict.fromkeys(file for data in parts for file in _files_of(data, store)))
    files = unpack(packed, parts[0].members, scratch, archives_only=True)
    return FileText(select_corpus(files), parts[0])


def _data_of(source: str, reading: Mapping[str, Any]) -> DataConfig:
    if not source:
        raise UserError(f"{_KEY} is empty. Name a file.")
    prefix = source[:-4] if source.endswith((".bin", ".idx")) else source
    if is_remote(source):
        parse_remote(numbered_sources(source)[0], _KEY)
    elif has_token_files(Path(prefix).expanduser()) and (
        prefix != source or not local_files(source)
    ):
        return DataConfig(prefix=prefix)
    elif not Path(source).exists() and (entry := read_table("datasets.yaml").get(source)):
        if validate(DataConfig, entry, "config/datasets.yaml", entry=source).blend:
            raise UserError(f"{_KEY}: {source} is a blend. Give each of its data sets a {_KEY}.")
        return validate(DataConfig, {**entry, **reading, "dataset": source}, "snakelm evaluate")
    return validate(DataConfig, {"source": source, **reading}, "snakelm evaluate")


def _files_of(data: DataConfig, store: DataStore) -> list[CorpusFile]:
    assert data.source is not None
    if not is_remote(data.source):
        paths = corpus_paths(data.source, _KEY)
        if not data.sha256:
            return [CorpusFile(path, str(path)) for path in paths]
    marker = store.downloaded(data)  # where the workflow keeps the same source
    with sole_writer(marker):
        folder, is_text = marker.with_name("files"), data.format == "text"
        return fetch(data.source, data.sha256, folder, store.offline, is_text=is_text)
