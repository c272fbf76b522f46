"""Turn the corpus into token files."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snakelm.config import RunConfig, RunFolder
from snakelm.core.events import log_step
from snakelm.data.markers import CorpusFile, part_files, remove_leftovers, sole_writer, total_bytes
from snakelm.data.readers.reading import Reading
from snakelm.data.store import DataStore, check_local_inputs, held_out_prefix, with_held_out
from snakelm.data.tokens.conversations import ChatTokenising
from snakelm.data.tokens.corpus import Tokenising
from snakelm.data.tokens.indexed import has_token_files, token_paths
from snakelm.data.tokens.origin import Origin, describe_fetched
from snakelm.data.tokens.pairs import tokenize_pairs
from snakelm.data.tokens.shards import awaited_shards, shard_count, shard_folder
from snakelm.data.tokens.summary import EMPTY, Tokenised
from snakelm.steps.clean_corpus import cleaned_inputs, kept_documents
from snakelm.steps.decompress import corpus_files
from snakelm.steps.registry import Job, Step
from snakelm.steps.resources import (
    Resources,
    as_long_as_allowed,
)
from snakelm.steps.tokenizer import tokenizer_file, tokenizer_folder
from snakelm.tokenizers.tokenizer import load_tokenizer


def prepare(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    """Make whatever training needs and the store lacks: the tokenizer, and the token files."""
    check_local_inputs(run, with_weights=False, version=store.version)
    tokenizer_folder(run, store)
    run_step(run, folder, store)


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    for part in run.parts:
        if part.corpus.prefix is None and not _is_complete(part, store):
            _make_token_files(part, store)


def tokenising_of(run: RunConfig, store: DataStore, files: list[CorpusFile]) -> Tokenising:
    data, tokenizer = run.corpus, load_tokenizer(tokenizer_folder(run, store))
    kind: Any = partial(ChatTokenising, chat=data.chat) if data.chat else Tokenising
    start = tokenizer.template.before if run.prepends_start_token else ()
    return kind(
        files,
        tokenizer,
        data.text_key,
        reading=Reading.of(data),
        checksums=True,
        start_ids=start,
        kept=kept_documents(run, store),
    )


def _make_token_files(run: RunConfig, store: DataStore) -> None:
    training, held_out = part_files(corpus_files(run, store))
    prefix, task = store.token_prefix(run), tokenising_of(run, store, training)
    with sole_writer(prefix):
        if _is_complete(run, store):
            return
        remove_leftovers(prefix.parent)
        params = {
            "tokenizer": tokenizer_folder(run, store).name,
            "text_key": run.corpus.text_key,
        }
        with log_step(store.events(run)["preprocess"], params) as log:
            describe_fetched(run.corpus, store).write(Origin.beside(prefix))
            if held_out:  # first, since the others stand for the whole entry
                apart = _write(replace(task, files=held_out), run, held_out_prefix(prefix))
                log.metrics[f"validation_{run.corpus.unit}"] = apart.documents
            made = _write(task, run, prefix, shard_count(run, store), shard_folder(prefix))
            log.emit("encoder", name=made.encoder)
            log.metrics.update(
                files=len(training) + len(held_out),
                bytes=total_bytes(training),
                documents=made.documents,
                empty_documents=made.dropped.get(EMPTY, 0),
                tokens=made.tokens,
                megabytes_per_second=total_bytes(training) / 1e6 / made.seconds,
            )


def _write(
    task: Tokenising, run: RunConfig, prefix: Path, shards: int = 1, folder: Path | None = None
) -> Tokenised:
    if not run.corpus.pairs:
        return task.write(prefix, shards, folder, record=True)
    made = tokenize_pairs(task.files, task.tokenizer, prefix, run.corpus)
    made.write(Tokenised.beside(prefix))
    return made


def _is_complete(run: RunConfig, store: DataStore) -> bool:
    return has_token_files(*with_held_out(run, [store.token_prefix(run)]))


def token_inputs(job: Job) -> list[Path]:
    """What a step waits for that trains."""
    prefixes = job.store.token_prefixes(job.run)
    return [*(path for prefix in prefixes for path in token_paths(prefix)), tokenizer_file(job)]


def tokenising_inputs(job: Job) -> list[Path]:
    return [*cleaned_inputs(job, job.part), tokenizer_file(job)]


def _inputs(job: Job) -> list[Path]:
    """A Slurm job needs no list of shards, since the step makes any that it does not find."""
    shards = [] if job.is_in_slurm else awaited_shards(job.part, job.store)
    return [*tokenising_inputs(job), *shards]


def _held_out_files(job: Job) -> list[Path]:
    _, *held_out = with_held_out(job.part, [job.store.token_prefix(job.part)])
    return [path for prefix in held_out for path in token_paths(prefix)]


STEP = Step(
    run_step,
    place="cpu",
    outputs=["tokens/{key}/text_document.bin", "tokens/{key}/text_document.idx"],
    inputs=_inputs,
    optional_outputs=_held_out_files,
    resources=Resources(threads=16, minutes=as_long_as_allowed),
)
