"""Train a vocabulary on the run's corpus, and put it in the store."""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.config import RunConfig, RunFolder
from snakelm.config.tokenizer import TrainedVocabulary
from snakelm.core.bars import byte_progress
from snakelm.core.console import say
from snakelm.core.errors import UserError
from snakelm.data.markers import CorpusFile, part_files, total_bytes
from snakelm.data.readers.compression import Advance
from snakelm.data.readers.conversations import ConversationFields
from snakelm.data.readers.documents import read_documents, read_records
from snakelm.data.readers.reading import Reading, Tally
from snakelm.data.store import DataStore
from snakelm.data.tokens.cleaned import Kept
from snakelm.data.tokens.pairs import read_pairs
from snakelm.data.vocabulary import saved_once
from snakelm.steps.clean_corpus import cleaned_inputs, kept_documents
from snakelm.steps.decompress import corpus_files
from snakelm.steps.registry import Step
from snakelm.steps.resources import Resources, as_long_as_allowed
from snakelm.tokenizers.bpe_training import sample_passages, train_bpe
from snakelm.tokenizers.tokenizer import Tokenizer

_GB_PER_SAMPLED_MEGABYTE = 0.15  # for text whose words never repeat


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    trained_vocabulary(run, store)


def trained_vocabulary(run: RunConfig, store: DataStore) -> Path:
    """Its folder in the store, made if it is missing."""
    return saved_once(store.tokenizer_of(run), lambda: _train(run.whole, store))


def check_same_vocabulary(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    """One that was deleted is trained again, perhaps by another release of the library."""
    checkpoints = list_checkpoints(folder.checkpoints)
    if not (checkpoints and isinstance(run.tokenizer, TrainedVocabulary)):
        return
    saved, stored = checkpoints[max(checkpoints)], store.tokenizer_of(run)
    try:
        is_same = Tokenizer.load(saved).vocabulary() == Tokenizer.load(stored).vocabulary()
    except UserError:  # training passes over a damaged checkpoint, and compares the token files
        return
    if not is_same:
        raise UserError(
            f"{stored} is not the vocabulary that {saved} was trained with. Restore the corpus. If "
            "it is unchanged, copy the checkpoint's tokenizer.json over that one, and delete "
            f"{store.root / 'tokens'} so that the corpus is tokenised again."
        )


def _train(run: RunConfig, store: DataStore) -> Tokenizer:
    setting, started = run.tokenizer, time.perf_counter()
    assert isinstance(setting, TrainedVocabulary)
    corpora = [(part, part_files(corpus_files(part, store))[0]) for part in run.parts]
    kept = [kept_documents(part, store) for part in run.parts]
    with byte_progress("Sampling", sum(total_bytes(files) for _, files in corpora)) as advance:
        each = (_texts(*corpus, own, advance) for corpus, own in zip(corpora, kept, strict=True))
        texts = chain.from_iterable(each)
        passages = sample_passages(texts, 1e6 * setting.sample_megabytes)
    megabytes = sum(len(passage.encode()) for passage in passages) / 1e6
    say(
        f"a vocabulary of {setting.train_bpe:,} tokens, from {megabytes:.3g} MB of text",
        "result",
    )
    tokenizer = train_bpe(passages, setting.train_bpe)
    say(f"Trained it in {time.perf_counter() - started:.1f} s", "detail")
    return tokenizer


def _texts(
    run: RunConfig, files: list[CorpusFile], kept: Kept | None, advance: Advance
) -> Iterator[str]:
    if kept:
        return kept.read_shard(files, run.corpus.text_key, 0, 1, advance, Reading.of(run.corpus))
    return (text for file in files for text in _texts_of_file(run, file, advance))


def _texts_of_file(run: RunConfig, file: CorpusFile, advance: Advance) -> Iterator[str]:
    data, reading = run.corpus, Reading.of(run.corpus)
    if data.chat and not data.chat.lead_sentences:
        fields = ConversationFields.of(data.text_key, reading, Tally())
        for contents in read_records(file, fields, advance):
            yield from contents
    elif data.pairs is None:
        yield from read_documents(file, data.text_key, advance, reading)
    else:
        for source, target in read_pairs(file, data, advance, Tally()):
            yield from (data.pairs.prefix + source, target)


def _memory_gb(run: RunConfig, has_devices: bool) -> float:
    assert isinstance(run.tokenizer, TrainedVocabulary)
    return 1 + _GB_PER_SAMPLED_MEGABYTE * run.tokenizer.sample_megabytes


STEP = Step(
    run_step,
    place="cpu",
    outputs=["vocabularies/{key}/tokenizer_config.json"],
    inputs=lambda job: [path for part in job.run.parts for path in cleaned_inputs(job, part)],
    resources=Resources(threads=16, memory_gb=_memory_gb, minutes=as_long_as_allowed),
)
