"""Bring the texts and tasks of the run's `evaluate` section into the store, for offline nodes."""

from pathlib import Path
from typing import NamedTuple

from snakelm.config import DataConfig, RunConfig, RunFolder
from snakelm.core.console import say
from snakelm.core.files import write_text
from snakelm.data.markers import CorpusFile
from snakelm.data.store import DataStore
from snakelm.steps.decompress import corpus_files
from snakelm.steps.registry import Job, Step


class StoredText(NamedTuple):
    files: list[CorpusFile]
    data: DataConfig  # how to read them


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    texts = evaluation_texts(run, store)
    write_text(store.evaluation(run), '{"version": 1}\n')
    say(", ".join([*texts, *run.evaluate.tasks]), "result")


def evaluation_texts(run: RunConfig, store: DataStore) -> dict[str, StoredText]:
    """By name. They are fetched and unpacked, as a corpus is, if they are missing."""
    texts = {}
    for name, text in run.evaluate.texts.items():
        as_corpus = run.model_copy(update={"data": text.data})
        texts[name] = StoredText(corpus_files(as_corpus, DataStore(store.root)), text.data)
    return texts


def evaluation_inputs(job: Job) -> list[Path]:
    """What a step waits for that reads the run's evaluation texts or tasks."""
    return [job.store.evaluation(job.run)] if job.run.evaluate.lists_anything else []


STEP = Step(run_step, place="host", outputs=["evaluations/{key}/ready.json"])
