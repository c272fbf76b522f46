"""From the `tokenizer` setting to a Tokenizer: one from the hub, or the user's own files."""

from collections.abc import Callable
from pathlib import Path

from snakelm.config import RunConfig
from snakelm.config.tokenizer import TokenizerConfig, TokenizerFiles, TrainedVocabulary
from snakelm.data.fetch import fetch_remote
from snakelm.data.icetk import IceTokenizer
from snakelm.data.markers import sole_writer
from snakelm.data.pieces import PIECE_FILES, PieceTokenizer
from snakelm.data.sources import HubFile, parse_remote
from snakelm.data.store import DataStore
from snakelm.data.tokenizer import (
    DEFAULT_END_TOKEN,
    TOKENIZER_FILES,
    AnyTokenizer,
    Tokenizer,
    load_tokenizer,
    read_end_token,
    tokenizer_files,
)
from snakelm.errors import UserError
from snakelm.files import atomic_folder

_GPT2_REPOSITORY = "openai-community/gpt2"
_GPT2_FILES = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


def stored_tokenizer(setting: TokenizerConfig, store: DataStore) -> Path:
    """The folder in the store of a tokenizer that is not trained, made if it is missing."""

    def make() -> AnyTokenizer:
        if isinstance(setting, TokenizerFiles):
            return _from_own_files(setting)
        assert isinstance(setting, str)
        is_gpt2 = setting == "gpt2"
        return Tokenizer.from_bpe(*gpt2_files(store)) if is_gpt2 else _from_hub(setting, store)

    return saved_once(store.tokenizer(setting), make)


def saved_once(folder: Path, make: Callable[[], AnyTokenizer]) -> Path:
    if not _is_complete(folder):
        with sole_writer(folder):
            if not _is_complete(folder):
                tokenizer = make()
                with atomic_folder(folder) as scratch:
                    tokenizer.save(scratch)
    return folder


def tokenizer_of_run(run: RunConfig, store: DataStore) -> AnyTokenizer | None:
    """None if it has yet to be downloaded or trained."""
    if not isinstance(run.tokenizer, TrainedVocabulary):
        return tokenizer_at_hand(run.tokenizer, store)
    folder = store.tokenizer_of(run)
    return load_tokenizer(folder) if _is_complete(folder) else None


def tokenizer_at_hand(setting: TokenizerConfig, store: DataStore) -> AnyTokenizer | None:
    """None if it has yet to be downloaded."""
    if isinstance(setting, TokenizerFiles):
        return _from_own_files(setting)
    folder = store.tokenizer(setting)
    return load_tokenizer(folder) if _is_complete(folder) else None


def gpt2_files(store: DataStore) -> tuple[Path, Path]:
    """GPT-2's vocab.json and merges.txt, downloaded unless a copy is here."""
    folder = store.root / "downloads" / "gpt2"
    with sole_writer(folder):
        vocab, merges = (
            fetch_remote(HubFile(_GPT2_REPOSITORY, name), sha256, folder, store.offline)
            for name, sha256 in _GPT2_FILES.items()
        )
    return vocab, merges


def _from_hub(repository: str, store: DataStore) -> AnyTokenizer:
    folder = store.root / "downloads" / store.tokenizer(repository).name

    def by_hand(name: str) -> bool:
        return (store.offline / parse_remote(f"{repository}/{name}").relative_path).is_file()

    def fetch(name: str) -> Path | None:
        """None only if the hub lacks it: a failed download must not pick another tokenizer."""
        try:
            return fetch_remote(parse_remote(f"{repository}/{name}"), None, folder, store.offline)
        except UserError as error:
            if str(error.__context__).startswith("HTTP 404"):
                return None
            raise

    names = [TOKENIZER_FILES[0], "vocab.json", *PIECE_FILES]
    for name in [*filter(by_hand, names)] or names:
        if file := fetch(name):
            config = fetch(TOKENIZER_FILES[1])
            end_token = read_end_token(config) if config else DEFAULT_END_TOKEN
            if name in PIECE_FILES:
                return PieceTokenizer(file, end_token)
            if name != "vocab.json":
                return Tokenizer.from_json(file, end_token)
            if merges := fetch("merges.txt"):
                return Tokenizer.from_bpe(file, merges, end_token)
    raise UserError(
        f"{repository} has no tokenizer.json, vocab.json with merges.txt, or "
        f"{' or '.join(PIECE_FILES)}. Check the name. HF_TOKEN opens a private repository."
    )


def _from_own_files(files: TokenizerFiles) -> AnyTokenizer:
    if files.icetk is not None:
        return IceTokenizer(Path(files.icetk).expanduser())
    if files.sentencepiece is not None:
        return PieceTokenizer(Path(files.sentencepiece).expanduser(), files.end_token)
    if files.vocab is not None and files.merges is not None:
        vocab, merges = Path(files.vocab).expanduser(), Path(files.merges).expanduser()
        return Tokenizer.from_bpe(vocab, merges, files.end_token)
    return Tokenizer.from_json(Path(files.file or "").expanduser(), files.end_token)


def _is_complete(folder: Path) -> bool:
    return all((folder / name).is_file() for name in tokenizer_files(folder))
