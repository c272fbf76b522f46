"""Bring the run's source to this machine, and list its files."""

import time

from snakelm.config import RunConfig, RunFolder
from snakelm.data.fetch import fetch
from snakelm.data.markers import (
    CorpusFile,
    read_marker,
    remove_leftovers,
    sole_writer,
    total_bytes,
    write_marker,
)
from snakelm.data.sources import without_secrets
from snakelm.data.store import DataStore
from snakelm.tracking.events import log_step


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    if run.data.prefix is None:
        downloaded_files(run, store)


def downloaded_files(run: RunConfig, store: DataStore) -> list[CorpusFile]:
    """The source's files, fetched if they are missing."""
    marker = store.downloaded(run.data)
    payload = marker.with_name("files")
    if files := read_marker(marker, store.root):
        return files
    with sole_writer(marker):
        if files := read_marker(marker, store.root):
            return files
        remove_leftovers(payload)
        source, sha256 = run.data.source or "", run.data.sha256
        params = {"source": without_secrets(source), "sha256": sha256}
        with log_step(store.events(run)["download"], params) as log:
            started = time.perf_counter()
            files = fetch(source, sha256, payload, store.offline)
            size, seconds = total_bytes(files), time.perf_counter() - started
            log.metrics.update(files=len(files), bytes=size)
            if files[0].path.is_relative_to(payload):  # a file used in place has no speed
                log.metrics["megabytes_per_second"] = size / 1e6 / seconds
            write_marker(marker, files, store.root)
    return files
