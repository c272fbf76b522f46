"""Bring the texts and tasks of the run's `evaluate` section into the store, for offline nodes."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from snakelm.config import RunConfig, RunFolder
from snakelm.core.console import say, some_of
from snakelm.core.errors import UserError
from snakelm.core.records import Record
from snakelm.data.markers import name_files, sole_writer
from snakelm.data.readers.documents import read_documents
from snakelm.data.readers.reading import Reading
from snakelm.data.sources.source import is_remote
from snakelm.data.store import DataStore
from snakelm.evaluate.tasks import TASK_FILE, Task
from snakelm.evaluate.texts import FileText
from snakelm.steps.decompress import corpus_files
from snakelm.steps.registry import Job, Step


class Fetched(Record):
    """The step's marker."""

    digests: list[str]  # of each text's documents, whatever files they came in


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    from snakelm.evaluate.harness import prepare_task

    digests = []
    for name, text in evaluation_texts(run, store).items():
        digest = hashlib.sha256()
        for document in _documents(name, text):
            digest.update(document.encode() + b"\0")
        digests.append(digest.hexdigest())
    for task in _tasks_to_prepare(run):
        with sole_writer(task.folder(store.root)):
            prepare_task(task, store.root)
    Fetched(digests=digests).write(store.evaluation(run))
    say(some_of([*run.evaluate.texts, *run.evaluate.tasks], most=6), "result")


def evaluation_texts(run: RunConfig, store: DataStore) -> dict[str, FileText]:
    """By name. They are fetched and unpacked, as a corpus is, if they are missing."""
    return {name: _fetched(run, name, store) for name in run.evaluate.texts}


def tasks_of(run: RunConfig) -> list[Task]:
    """Each is prepared in its `folder(store.root)`."""
    section = run.evaluate
    return [Task(name, section.few_shot, section.limit, section.chat) for name in section.tasks]


def _tasks_to_prepare(run: RunConfig) -> list[Task]:
    """Cleaning reads all of a task's examples, whatever the run's limit, on a node too."""
    whole = [Task(name) for name in run.evaluate.tasks] if run.whole.decontaminates else []
    return [*tasks_of(run), *whole]


def check_task_files(run: RunConfig) -> None:
    for task in tasks_of(run):
        task.files()


def check_local_texts(run: RunConfig, store: DataStore) -> None:
    """Each is read as far as its first words."""
    for name, text in run.evaluate.texts.items():
        if not is_remote(text.source or ""):
            next(filter(str.strip, _documents(name, _fetched(run, name, store))))


def _fetched(run: RunConfig, name: str, store: DataStore) -> FileText:
    data = run.evaluate.texts[name].data
    try:
        as_corpus = run.model_copy(update={"data": data})
        return FileText(corpus_files(as_corpus, DataStore(store.root)), data)
    except UserError as error:
        raise UserError(f"evaluate.texts.{name}: {error}") from None


def _documents(name: str, text: FileText) -> Iterator[str]:
    is_blank, reading = True, Reading.of(text.data)
    try:
        for file in text.files:
            for document in filter(None, read_documents(file, text.data.text_key, None, reading)):
                is_blank = is_blank and document.isspace()
                yield document
        if is_blank:
            raise UserError(f"there is no text in {name_files(text.files)}. Check the source.")
    except UserError as error:
        problem = str(error).replace("data.text_key or --json-keys", "its text_key")
        raise UserError(f"evaluate.texts.{name}: {problem}") from None


def evaluation_inputs(job: Job, is_finished: bool = False) -> list[Path]:
    """What a step waits for that reads the run's evaluation texts or tasks.

    Another run's newer download must not put one out of date that `is_finished`.
    """
    if not job.run.evaluate.lists_anything:
        return []
    marker = job.store.evaluation(job.run)
    is_ready = is_finished and all(path.exists() for path in (marker, *_contents(job)))
    return [] if is_ready else [marker]


def _contents(job: Job) -> list[Path]:
    texts = [job.store.decompressed(text.data) for text in job.run.evaluate.texts.values()]
    return texts + [task.folder(job.store.root) / TASK_FILE for task in _tasks_to_prepare(job.run)]


STEP = Step(
    run_step, place="host", outputs=["evaluations/{key}/ready.json"], optional_outputs=_contents
)
