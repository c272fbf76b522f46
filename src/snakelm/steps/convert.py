"""The convert step: the last checkpoint as a Hugging Face folder."""

from snakelm.checkpoint.convert import convert
from snakelm.config import RunConfig, RunFolder
from snakelm.console import say
from snakelm.data.store import DataStore
from snakelm.tracking.events import log_step
from snakelm.tracking.records import Trained


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    checkpoint = Trained.read(folder.trained).checkpoint
    with log_step(folder.events("convert"), {"to": "hf"}, {"checkpoint": checkpoint}) as log:
        converted = convert(folder.checkpoints / checkpoint, folder.model, "hf", replace=True)
        log.metrics.update(tensors=converted.tensors, bytes=converted.bytes)
    say(f"exported {checkpoint} to {folder.model} ({converted.bytes / 1e6:,.1f} MB)")
