"""Unpack what was downloaded, and list the corpus's files."""

import time

from snakelm.config import RunConfig, RunFolder
from snakelm.data.markers import (
    CorpusFile,
    read_marker,
    remove_leftovers,
    sole_writer,
    total_bytes,
    write_marker,
)
from snakelm.data.store import DataStore
from snakelm.data.unpack import unpack
from snakelm.steps.download import downloaded_files
from snakelm.tracking.events import log_step


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    if run.data.prefix is None:
        corpus_files(run, store)


def corpus_files(run: RunConfig, store: DataStore) -> list[CorpusFile]:
    """The corpus as plain files, fetched and unpacked if they are missing."""
    marker = store.decompressed(run.data)
    payload = marker.with_name("files")
    if files := read_marker(marker, store.root):
        return files
    packed = downloaded_files(run, store)
    with sole_writer(marker):
        if files := read_marker(marker, store.root):
            return files
        remove_leftovers(marker.parent)
        with log_step(store.events(run)["decompress"], {"members": run.data.members}) as log:
            started = time.perf_counter()
            files = unpack(packed, run.data.members, payload)
            seconds = time.perf_counter() - started
            written = total_bytes([file for file in files if file.path.parent == payload])
            log.metrics.update(
                files=len(files),
                input_bytes=total_bytes(packed),
                bytes=total_bytes(files),
                megabytes_per_second=written / 1e6 / seconds,
            )
            write_marker(marker, files, store.root)
    return files
