"""Decide which documents `data.clean` keeps, from the rows of all shards."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from snakelm.config import RunConfig, RunFolder
from snakelm.data.cleaning.corpus import Cleaning
from snakelm.data.readers.documents import read_shard
from snakelm.data.readers.reading import Reading
from snakelm.data.store import DataStore
from snakelm.data.tokens.cleaned import Kept, contamination_reasons
from snakelm.data.tokens.shards import Shard, shard_count, shard_folder
from snakelm.steps.decompress import corpus_files
from snakelm.steps.registry import Job, Step
from snakelm.steps.resources import Resources, as_long_as_allowed


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    kept_documents(run, store)


def kept_documents(run: RunConfig, store: DataStore) -> Kept | None:
    """Of one data set, which is cleaned if that is yet to be done. None without `data.clean`."""
    if not run.corpus.cleaning:
        return None
    entry = store.cleaned(run).parent
    return Kept.read_if_sound(entry) or cleaning_of(run, store).write(
        entry, shard_count(run, store)
    )


def cleaning_of(run: RunConfig, store: DataStore) -> Cleaning:
    data, section = run.corpus, run.evaluate
    assert data.cleaning is not None
    texts = [partial(_documents_of_text, name, run, store) for name in section.texts]
    texts += [partial(_documents_of_task, name, store) for name in section.tasks]
    evaluations = dict(zip(contamination_reasons(section), texts, strict=True))
    return Cleaning(
        corpus_files(run, store),
        data.cleaning,
        data.text_key,
        Reading.of(data),
        evaluations if data.cleaning.decontaminate else {},
    )


def _documents_of_text(name: str, run: RunConfig, store: DataStore) -> Iterator[str]:
    from snakelm.steps.download_evaluation import evaluation_texts

    text = evaluation_texts(run, store)[name]
    return read_shard(text.files, text.data.text_key, 0, 1, reading=Reading.of(text.data))


def _documents_of_task(name: str, store: DataStore) -> Iterator[str]:
    from snakelm.evaluate.harness import prepare_task
    from snakelm.evaluate.tasks import Task, task_texts

    return task_texts(prepare_task(Task(name), store.root))


def cleaned_inputs(job: Job, run: RunConfig) -> list[Path]:
    """What a step waits for that reads the documents of `run`, which has one data set."""
    cleaned = [job.store.cleaned(run)] if run.corpus.cleaning else []
    return [job.store.decompressed(run.corpus), *cleaned]


def cleaning_inputs(job: Job) -> list[Path]:
    """The marker of the evaluations changes with keys that have no bearing on a finished step."""
    run, store = job.part, job.store
    is_due = run.decontaminates and not store.cleaned(run).exists()
    return [store.decompressed(run.corpus), *([store.evaluation(run)] if is_due else [])]


def _inputs(job: Job) -> list[Path]:
    """A Slurm job needs no list of shards, since the step makes any that it does not find."""
    marker = job.store.cleaned(job.part)
    total = 1 if job.is_in_slurm or marker.exists() else shard_count(job.part, job.store)
    shards = [shard_folder(marker) / f"{shard}.json" for shard in Shard.all_of(total) if total > 1]
    return [*cleaning_inputs(job), *shards]


# Not `clean`, which many a working folder's Snakefile has as a rule of its own.
STEP = Step(
    run_step,
    place="cpu",
    outputs=["cleaned/{key}/cleaned.json"],
    inputs=_inputs,
    resources=Resources(threads=4, minutes=as_long_as_allowed),
)
