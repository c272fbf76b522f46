"""Turn the corpus into token files."""

from pathlib import Path

from snakelm.config import RunConfig, RunFolder
from snakelm.data.corpus import tokenize_corpus
from snakelm.data.indexed import token_paths
from snakelm.data.markers import part_files, remove_leftovers, sole_writer
from snakelm.data.pairs import held_out_prefix, tokenize_pairs
from snakelm.data.store import DataStore, check_local_inputs
from snakelm.data.tokenizer import load_tokenizer
from snakelm.data.vocabulary import stored_tokenizer
from snakelm.steps.decompress import corpus_files
from snakelm.tracking.events import log_step


def prepare(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    """Make whatever training needs and the store lacks: the tokenizer, and the token files."""
    check_local_inputs(run, with_weights=False)
    stored_tokenizer(run.tokenizer, store)
    run_step(run, folder, store)


def run_step(run: RunConfig, folder: RunFolder, store: DataStore) -> None:
    prefix = store.token_prefix(run)
    if run.corpus.prefix is not None or _is_complete(prefix):
        return
    tokenizer_folder = stored_tokenizer(run.tokenizer, store)
    files = corpus_files(run, store)
    with sole_writer(prefix):
        if _is_complete(prefix):
            return
        remove_leftovers(prefix.parent)
        params = {"tokenizer": tokenizer_folder.name, "text_key": run.corpus.text_key}
        with log_step(store.events(run)["preprocess"], params) as log:
            tokenizer = load_tokenizer(tokenizer_folder)
            if run.corpus.pairs is None:
                summary = tokenize_corpus(files, tokenizer, prefix, run.corpus.text_key)
            else:
                training, held_out = part_files(files)
                if held_out:  # first, since the others stand for the whole entry
                    apart = tokenize_pairs(held_out, tokenizer, held_out_prefix(prefix), run.corpus)
                    log.metrics["validation_pairs"] = apart.documents
                summary = tokenize_pairs(training, tokenizer, prefix, run.corpus)
            log.emit("encoder", name=summary.encoder)
            log.metrics.update(
                files=len(files),
                bytes=summary.input_bytes,
                documents=summary.documents,
                empty_documents=summary.empty_documents,
                tokens=summary.tokens,
                megabytes_per_second=summary.megabytes_per_second,
            )


def _is_complete(prefix: Path) -> bool:
    return all(path.is_file() for path in token_paths(prefix))
