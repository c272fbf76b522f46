"""`snakelm preprocess`: Megatron's preprocess_data.py, with its flags."""

import argparse
import gc
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from snakelm import __version__
from snakelm.core.errors import UserError

if TYPE_CHECKING:
    from snakelm.data.tokens.corpus import Tokenising
    from snakelm.tokenizers.tokenizer import AnyTokenizer

_MOST_PARTITIONS = 4096
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# Megatron's flags that would change the output in ways that we do not.
_REFUSED = {
    "--split-sentences": "each document is one sequence",
    "--keep-newlines": "newlines are always kept",
    "--lang": "sentences are not split",
    "--vocab-size": "the size is that of the vocabulary file",
    "--vocab-extra-ids": "no tokens are added to the vocabulary",
    "--find-optimal-num-workers": "every core is used unless --workers says otherwise",
    "--workers-to-check": "every core is used unless --workers says otherwise",
    "--max-documents": "the whole input is read",
}


def preprocess(context: typer.Context) -> None:
    """Turn JSONL or text files into Megatron's .bin and .idx. Takes Megatron's flags."""
    options = _parse(context.args)
    if options.workers:  # both encoders read this when they start their threads
        os.environ["RAYON_NUM_THREADS"] = str(min(options.workers, os.cpu_count() or 1))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's would spin on the same cores
    # Imports and vocabularies make many objects and no garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    from snakelm.data.markers import CorpusFile
    from snakelm.data.readers.reading import Reading
    from snakelm.data.sources.local import corpus_paths
    from snakelm.data.sources.selection import select_corpus
    from snakelm.data.sources.unpack import unpack
    from snakelm.data.tokens.corpus import Tokenising

    if options.dedup == "near":
        from snakelm.data.cleaning.duplicates import minhash_library

        minhash_library()
    paths = [path for source in options.input for path in corpus_paths(source, "--input")]
    tokenizer = _tokenizer(options)
    reading = Reading(options.encoding, options.skip_bad_records, options.format, options.quoting)
    prefix = os.path.expanduser(options.output_prefix)  # noqa: PTH111 (Path drops a final slash)
    folder = Path(f"{prefix}_").parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as scratch:
        packed = [CorpusFile(path, str(path)) for path in paths]
        files = unpack(packed, options.members, Path(scratch, "files"), archives_only=True)
        files = select_corpus(files)
        for key in options.json_keys:
            output = Path(f"{prefix}_{key}_document")
            task, shards = Tokenising(files, tokenizer, key, options.append_eod, reading), None
            if options.partitions > 1:
                shards = _shard_folder(output, paths, options, tokenizer)
            if options.dedup:
                task = _deduplicated(task, options, shards or Path(tempfile.mkdtemp(dir=scratch)))
            task.write(output, options.partitions, shards)


def _deduplicated(task: "Tokenising", options: argparse.Namespace, folder: Path) -> "Tokenising":
    from snakelm.config.clean import CleanConfig
    from snakelm.data.cleaning.corpus import Cleaning

    settings = CleanConfig(dedup=options.dedup)
    cleaning = Cleaning(task.files, settings, task.key, task.reading, threads=options.workers)
    return replace(task, kept=cleaning.write(folder / "cleaned", options.partitions))


def _shard_folder(
    output: Path, inputs: list[Path], options: argparse.Namespace, tokenizer: "AnyTokenizer"
) -> Path:
    """It outlasts a kill, and is emptied if anything has changed that bears on its shards."""
    from snakelm.core.files import write_text
    from snakelm.data.store import stamp

    files = [*inputs, options.vocab_file, options.merge_file, options.tokenizer_model]
    stamps = [stamp(path.resolve()) for path in files if path]
    flags = [options.append_eod, options.encoding, options.skip_bad_records, options.partitions]
    settings = json.dumps(
        [
            __version__,
            stamps,
            flags,
            options.members,
            options.format,
            options.quoting,
            options.dedup,
            tokenizer.end_id,
        ]
    )
    record = output.with_name(f".{output.name}.shards") / "settings.json"
    if not record.is_file() or record.read_text(encoding="utf-8") != settings:
        shutil.rmtree(record.parent, ignore_errors=True)
        write_text(record, settings)
    return record.parent


def _tokenizer(options: argparse.Namespace) -> "AnyTokenizer":
    from snakelm.data.store import DataStore
    from snakelm.tokenizers.pieces import PieceTokenizer
    from snakelm.tokenizers.tokenizer import Tokenizer

    if options.tokenizer_type == "SentencePieceTokenizer":
        return PieceTokenizer(options.tokenizer_model, options.end_token)
    if options.tokenizer_model:
        return Tokenizer.from_json(options.tokenizer_model, options.end_token)
    if options.vocab_file:
        return Tokenizer.from_bpe(options.vocab_file, options.merge_file, options.end_token)

    from snakelm.data.vocabulary import gpt2_files

    return Tokenizer.from_bpe(*gpt2_files(DataStore(options.data_dir)), options.end_token)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `snakelm preprocess --help`.")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    for argument in arguments:
        if (flag := argument.partition("=")[0]) in _REFUSED:
            parser.error(f"{flag} is not supported: {_REFUSED[flag]}. Leave it out")
    options = parser.parse_args(arguments)
    if bool(options.vocab_file) != bool(options.merge_file):
        parser.error("give --vocab and --merge-file together, or neither for GPT-2's")
    if options.vocab_file and options.tokenizer_model:
        parser.error("give either --vocab and --merge-file, or --tokenizer-model")
    if options.tokenizer_type == "HuggingFaceTokenizer" and not options.tokenizer_model:
        parser.error("HuggingFaceTokenizer needs --tokenizer-model, the path of a tokenizer.json")
    if options.tokenizer_type == "SentencePieceTokenizer" and not options.tokenizer_model:
        parser.error("SentencePieceTokenizer needs --tokenizer-model, the path of its model")
    if options.workers is not None and options.workers < 1:
        parser.error(f"--workers should be at least 1, not {options.workers}")
    if not 1 <= options.partitions <= _MOST_PARTITIONS:
        parser.error(f"--partitions should be 1 to {_MOST_PARTITIONS}, not {options.partitions}")
    return options


def _parser() -> _Parser:
    parser = _Parser(prog="snakelm preprocess", description=preprocess.__doc__)
    add = parser.add_argument
    add("--input", nargs="+", required=True, help="files, folders or globs; compressed or not")
    add("--output-prefix", required=True, metavar="P", help="writes P_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="default: text")
    add("--members", metavar="GLOB", help="the files to read in an archive; default: all")
    add("--encoding", metavar="NAME", help="of the input, such as gb18030; default: UTF-8")
    add("--format", choices=["text", "jsonl", "json", "csv", "tsv"], help="default: detected")
    add("--quoting", choices=["csv", "none"], help="whether quotes enclose the fields of a table")
    add("--skip-bad-records", action="store_true", help="count and leave out, instead of stopping")
    add("--dedup", choices=["exact", "near"], help="keep only the first copy of each document")
    add("--append-eod", action="store_true", help="end each document with the end token")
    kinds = ["GPT2BPETokenizer", "HuggingFaceTokenizer", "SentencePieceTokenizer"]
    add("--tokenizer-type", choices=kinds)
    add("--vocab-file", "--vocab", type=Path, metavar="FILE", help="default: GPT-2's")
    add("--merge-file", type=Path, metavar="FILE", help="the merges that go with --vocab")
    add("--tokenizer-model", type=Path, metavar="FILE", help="tokenizer.json or SentencePiece's")
    add("--end-token", default="<|endoftext|>", metavar="TOKEN", help="default: %(default)s")
    add("--workers", type=int, metavar="N", help="threads; default: one for each core")
    add("--partitions", type=int, default=1, metavar="N", help="shards, which outlast a kill")
    add("--keep-sequential-samples", action="store_true", help="accepted; the order is always kept")
    add("--dataset-impl", choices=["mmap"])
    add("--chunk-size", "--log-interval", type=int, metavar="N", help="accepted; without effect")
    add(
        "--data-dir",
        type=Path,
        default=os.environ.get("SNAKELM_DATA_DIR", "data"),
        metavar="DIR",
        help="where GPT-2's vocabulary is kept; default: %(default)s",
    )
    return parser
