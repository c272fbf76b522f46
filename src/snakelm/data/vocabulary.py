"""From the `tokenizer` setting to a Tokenizer: one from the hub, or the user's own files."""

from pathlib import Path

from snakelm.config import TokenizerFiles
from snakelm.config.run import TokenizerConfig
from snakelm.data.fetch import fetch_remote
from snakelm.data.icetk import IceTokenizer
from snakelm.data.markers import sole_writer
from snakelm.data.sources import HubFile, parse_remote
from snakelm.data.store import DataStore
from snakelm.data.tokenizer import (
    TOKENIZER_FILES,
    AnyTokenizer,
    Tokenizer,
    load_tokenizer,
    read_end_token,
    tokenizer_files,
)
from snakelm.files import atomic_folder

_GPT2_REPOSITORY = "openai-community/gpt2"
_GPT2_FILES = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}


def stored_tokenizer(setting: TokenizerConfig, store: DataStore) -> Path:
    """The tokenizer's folder in the store, made if it is missing."""
    folder = store.tokenizer(setting)
    if _is_complete(folder):
        return folder
    with sole_writer(folder):
        if not _is_complete(folder):
            if isinstance(setting, TokenizerFiles):
                tokenizer = _from_own_files(setting)
            elif setting == "gpt2":
                tokenizer = Tokenizer.from_bpe(*gpt2_files(store))
            else:
                tokenizer = _from_hub(setting, store)
            with atomic_folder(folder) as scratch:
                tokenizer.save(scratch)
    return folder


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


def _from_hub(repository: str, store: DataStore) -> Tokenizer:
    folder = store.root / "downloads" / store.tokenizer(repository).name
    file, config = (
        fetch_remote(parse_remote(f"{repository}/{name}"), None, folder, store.offline)
        for name in TOKENIZER_FILES
    )
    return Tokenizer.from_json(file, read_end_token(config))


def _from_own_files(files: TokenizerFiles) -> AnyTokenizer:
    if files.icetk is not None:
        return IceTokenizer(Path(files.icetk).expanduser())
    if files.vocab is not None and files.merges is not None:
        vocab, merges = Path(files.vocab).expanduser(), Path(files.merges).expanduser()
        return Tokenizer.from_bpe(vocab, merges, files.end_token)
    return Tokenizer.from_json(Path(files.file or "").expanduser(), files.end_token)


def _is_complete(folder: Path) -> bool:
    return all((folder / name).is_file() for name in tokenizer_files(folder))
