"""Bring the weights that a run starts from to this machine, and list their files."""

import shutil
from pathlib import Path

from snakelm.checkpoint.detect import find_model
from snakelm.config import RunConfig, RunFolder
from snakelm.data.markers import CorpusFile, made_once, total_bytes
from snakelm.data.store import DataStore
from snakelm.data.weights import hub_name, local_weights
from snakelm.files import atomic_folder
from snakelm.tracking.events import log_step


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    assert run.weights is not None
    downloaded_weights(run.weights, store)


def downloaded_weights(weights: str, store: DataStore) -> list[CorpusFile]:
    marker = store.downloaded_weights(weights)

    def make() -> list[CorpusFile]:
        with log_step(marker.with_name("download.jsonl"), {"source": weights}) as log:
            name = hub_name(weights)
            paths = _from_hub(name, store.weights(weights)) if name else local_weights(weights)
            files = [CorpusFile(path, str(path)) for path in paths]
            log.metrics.update(files=len(files), bytes=total_bytes(files))
        return files

    return made_once(marker, store.root, make)


def _from_hub(name: str, folder: Path) -> list[Path]:
    """The hub's cache may lie where no compute node or container sees it."""
    with atomic_folder(folder) as scratch:
        for cached in filter(Path.is_file, find_model(name).folder.iterdir()):
            try:
                (scratch / cached.name).hardlink_to(cached.resolve())
            except OSError:
                shutil.copyfile(cached, scratch / cached.name)
    return sorted(folder.iterdir())
