"""Where downloads and token files lie. The Snakefile imports this, so its imports stay light."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from snakelm.config import DataConfig, RunConfig, TokenizerFiles
from snakelm.config.paths import STEPS
from snakelm.config.tokenizer import TokenizerConfig, TokenizerOfWeights, TrainedVocabulary
from snakelm.core.errors import MissingInput
from snakelm.core.files import sha256_of
from snakelm.data.sources import source as sources
from snakelm.data.sources.local import corpus_paths, local_files, relative_to_hint
from snakelm.data.sources.weights import check_weights_source, hub_name, is_archive, local_weights

# Raise it when the same settings would give other documents, tokens or splits.
DATA_VERSION = 2
_AS_FETCHED = 1  # the version of entries that hold a source's own bytes
_ICETK_REMEDY = (
    "The icetk package downloads it to ~/.icetk_models/; see docs/guides/cluster.md. Check the path"
)


@dataclass(frozen=True)
class DataStore:
    """The folder of downloads and token files that runs share.

    Each entry is named by the settings that determine its content, so runs that agree on those
    share it, and a changed setting or local file never meets a stale entry.
    """

    root: Path
    version: int = DATA_VERSION  # an earlier one finds the entries that a run was begun with
    # Of token files and tokenizers: the entry that a run began with, by the name it would now get.
    earlier_names: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def offline(self) -> Path:
        """Where files go that were fetched by hand."""
        return self.root / "offline"

    def downloaded(self, data: DataConfig) -> Path:
        """The marker that lists the source's files. What was fetched lies beside it."""
        key = _key(_corpus_name(data), _AS_FETCHED, _source_settings(data, self.version))
        return self.root / "downloads" / key / "files.json"

    def decompressed(self, data: DataConfig) -> Path:
        """The marker that lists the corpus's files. What was unpacked lies beside it."""
        settings = _source_settings(data, self.version), data.members
        key = _key(_corpus_name(data), self.version, *settings)
        return self.root / "corpora" / key / "files.json"

    def cleaned(self, run: RunConfig) -> Path:
        """The record of what `data.clean` drops from one data set."""
        settings = _document_settings(run, self.version)
        key = _key(_corpus_name(run.corpus), self.version, "cleaned", settings)
        return self.root / "cleaned" / key / "cleaned.json"

    def tokenizer(self, tokenizer: TokenizerConfig) -> Path:
        """The folder that `Tokenizer.load` reads."""
        name = tokenizer if isinstance(tokenizer, str) else "own"
        return self._entry("tokenizers", _key(name, self.version, _tokenizer_settings(tokenizer)))

    def tokenizer_of(self, run: RunConfig) -> Path:
        """The folder of the run's tokenizer, which may be one that is trained on its corpus."""
        if not isinstance(run.tokenizer, TrainedVocabulary):
            return self.tokenizer(run.tokenizer)
        name = f"bpe{run.tokenizer.train_bpe}"
        key = _key(name, self.version, _vocabulary_settings(run, self.version))
        return self._entry("vocabularies", key)

    def token_prefix(self, run: RunConfig) -> Path:
        """The run's .bin and .idx files, without the extension."""
        data = run.corpus
        if data.prefix is not None:
            return Path(data.prefix).expanduser()
        settings = _document_settings(run, self.version), _vocabulary_settings(run, self.version)
        start = ["start token"] if run.prepends_start_token else []
        key = _key(_corpus_name(data), self.version, *settings, *start)
        return self._entry("tokens", key) / "text_document"

    def token_prefixes(self, run: RunConfig) -> list[Path]:
        """One for each data set of a blend."""
        return [self.token_prefix(part) for part in run.parts]

    def downloaded_weights(self, weights: str) -> Path:
        """The marker that lists the files of a model to start from, as they came."""
        version = self.version if hub_name(weights) else _AS_FETCHED  # which files are taken
        key = _key(
            Path(weights).name, version, weights, [stamp(path) for path in local_weights(weights)]
        )
        return self.root / "weights" / key / "downloaded.json"

    def ready_weights(self, weights: str) -> Path:
        """The marker that says that `self.weights(weights)` is complete."""
        downloaded = self.downloaded_weights(weights)
        return downloaded.with_name("unpacked.json") if is_archive(weights) else downloaded

    def weights(self, weights: str) -> Path:
        """The model's folder. A user's own is read in place."""
        if hub_name(weights) or is_archive(weights):
            return self.downloaded_weights(weights).with_name("files")
        return Path(weights).expanduser()

    def evaluation(self, run: RunConfig) -> Path:
        """The marker that says that the texts and tasks of the run's `evaluate` are here."""
        section = run.evaluate
        texts = [_corpus_settings(text.data, DATA_VERSION) for text in section.texts.values()]
        tasks = section.model_dump(include={"tasks", "few_shot", "limit", "chat"})
        key = _key("evaluation", DATA_VERSION, texts, tasks, run.whole.decontaminates)
        return self.root / "evaluations" / key / "ready.json"

    def entries(self, run: RunConfig) -> dict[str, Path]:
        """The folder that each shared rule makes for a run. Of a blend, ask for each part's."""
        rule = "vocabulary" if isinstance(run.tokenizer, TrainedVocabulary) else "tokenizer"
        entries = {rule: self.tokenizer_of(run)}
        if run.weights:
            folder = self.downloaded_weights(run.weights).parent
            entries |= {"download_weights": folder, "decompress_weights": folder}
        if run.data and run.data.source is not None:
            entries |= {
                "download": self.downloaded(run.data).parent,
                "decompress": self.decompressed(run.data).parent,
                "preprocess": self.token_prefix(run).parent,
            }
        if run.data and run.data.source is not None and run.data.cleaning:
            entries["clean_corpus"] = self.cleaned(run).parent
        if run.evaluate.lists_anything:
            entries["download_evaluation"] = self.evaluation(run).parent
        return entries

    def all_entries(self, run: RunConfig) -> list[tuple[str, Path]]:
        """Each rule with its folder, for every data set of a blend too."""
        each = (entry for part in run.parts or [run] for entry in self.entries(part).items())
        return list(dict.fromkeys(each))

    def part_using(self, run: RunConfig, key: str) -> RunConfig:
        """The part of a blend that the entry `key` is made for, or else the run itself."""
        for part in run.parts if run.data and run.data.blend else ():
            if key in (folder.name for folder in self.entries(part).values()):
                return part
        return run

    def events(self, run: RunConfig) -> dict[str, Path]:
        """The event file of each step that prepares the run's corpus, or else its weights."""
        steps = {rule.removesuffix("_weights"): path for rule, path in self.entries(run).items()}
        return {step: path / f"{step}.jsonl" for step, path in steps.items() if step in STEPS}

    def _entry(self, folder: str, key: str) -> Path:
        return self.root / folder / self.earlier_names.get(key, key)


def held_out_prefix(prefix: Path) -> Path:
    """Of the token files from a source that is for validation alone."""
    return prefix.with_name(f"{prefix.name}_validation")


def with_held_out(run: RunConfig, prefixes: Sequence[Path]) -> list[Path]:
    """All the token files that a run reads, given those of its data sets."""
    held_out = [held_out_prefix(prefixes[0])] if run.corpus.validation_source else []
    return [*prefixes, *held_out]


def check_local_inputs(
    run: RunConfig, with_weights: bool = True, version: int = DATA_VERSION
) -> None:
    """Refuse a run that names a missing file or an impossible source.

    `version` is that of the run's token files, if it has begun.
    """
    if run.weights and with_weights:
        check_weights_source(run.weights)
    for number, part in enumerate(run.parts):
        check_corpus(part.corpus, f"data.blend.{number}" if run.corpus.blend else "data", version)
    for key, path in _tokenizer_files(run.tokenizer).items():
        _require_file(
            f"tokenizer.{key}", path, _ICETK_REMEDY if key == "icetk" else "Check the path"
        )
    for key, path in run.inference.files().items():
        _require_file(f"inference.{key}", path, "Check the path")
    for name, text in run.evaluate.texts.items():
        check_corpus(text.data, f"evaluate.texts.{name}")


def check_corpus(data: DataConfig, place: str = "data", version: int = DATA_VERSION) -> None:
    for key, source in _sources(data, place).items():
        if sources.is_remote(source):
            sources.parse_remote(sources.numbered_sources(source)[0], key)
        elif version == DATA_VERSION or not files_of(source, version):
            corpus_paths(source, key)
    if data.chat and data.chat.template:
        _require_file(f"{place}.chat.template", data.chat.template, "Name a file of Jinja")
    if data.source is None:
        for extension in (".bin", ".idx"):
            remedy = "Give the name that the .bin and .idx files share, without the extension"
            _require_file(f"{place}.prefix", f"{data.prefix}{extension}", remedy)


def local_inputs(run: RunConfig) -> list[Path]:
    """The user's own files that a run reads."""
    parts = run.data.parts if run.data else []
    origins = [source for data in parts for source in _sources(data).values()]
    origins += [text.source or "" for text in run.evaluate.texts.values()]
    named = [*_tokenizer_files(run.tokenizer).values(), *run.inference.files().values()]
    named += [data.prefix + end for data in parts for end in (".bin", ".idx") if data.prefix]
    named += [data.chat.template for data in parts if data.chat and data.chat.template]
    local = [source for source in origins if source and not sources.is_remote(source)]
    corpus = [path for source in local for path in local_files(source)]
    models = dict.fromkeys([run.weights, getattr(run.tokenizer, "weights", None)])
    weights = [path for model in models if model for path in local_weights(model)]
    return [*(Path(name).expanduser() for name in named), *corpus, *weights]


def corpus_signature(data: DataConfig | None, version: int = DATA_VERSION) -> object:
    """Differs for most other corpora, but not for a copy of this one. It reads no content."""
    if data is None:
        return None
    if data.blend:  # its weights are compared as settings
        each = [corpus_signature(part, version) for part in data.parts]
        return each if len(each) > 1 else each[0]
    if data.source and sources.is_remote(data.source):
        origin: object = data.sha256 or sources.without_secrets(data.source)
    else:
        paths = files_of(data.source or f"{data.prefix}.bin", version)
        origin = [len(paths), sum(path.stat().st_size for path in paths)]
    return origin, *reading_settings(data)


def reading_settings(data: DataConfig) -> list[object]:
    """All that makes documents of a source's files."""
    return [data.members, data.text_key, *_optional_settings(data)]


def tokenizer_signature(tokenizer: TokenizerConfig) -> object:
    if isinstance(tokenizer, str):
        return tokenizer
    if not isinstance(tokenizer, TokenizerFiles):
        return tokenizer.model_dump()
    paths = [Path(path).expanduser() for path in _tokenizer_files(tokenizer).values()]
    return [sha256_of(path) for path in paths if path.is_file()], tokenizer.end_token


def _require_file(key: str, path: str, remedy: str) -> None:
    if not Path(path).expanduser().is_file():
        raise MissingInput(f"{key}: there is no file {path}. {remedy}{relative_to_hint(path)}.")


def _key(name: str, version: int, *settings: object) -> str:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-") or "corpus"
    digest = hashlib.sha256(json.dumps([version, *settings]).encode())
    return f"{slug}-{digest.hexdigest()[:12]}"


def _corpus_name(data: DataConfig) -> str:
    # Not data.dataset: a source is the same corpus under any name.
    return Path(sources.without_secrets(data.source or "").removeprefix("pypi:")).name


def _sources(data: DataConfig, place: str = "data") -> dict[str, str]:
    named = {
        f"{place}.source": data.source,
        f"{place}.{data.validation_key}": data.validation_source,
    }
    return {key: source for key, source in named.items() if source is not None}


def _corpus_settings(data: DataConfig, version: int) -> object:
    return _source_settings(data, version), *reading_settings(data)


def _document_settings(run: RunConfig, version: int) -> object:
    """All that determines the documents which one data set gives to a tokenizer."""
    corpus, section = _corpus_settings(run.corpus, version), run.evaluate
    if not run.decontaminates:
        return corpus
    texts = {name: _corpus_settings(text.data, version) for name, text in section.texts.items()}
    files = [Path(task).expanduser() for task in section.tasks if task.endswith((".yaml", ".yml"))]
    return corpus, texts, section.tasks, [*map(stamp, files)]


def _source_settings(data: DataConfig, version: int) -> object:
    held_out = [_identity(data.validation_source, version)] if data.validation_source else []
    return _identity(data.source or "", version), (data.sha256 or "").lower(), *held_out


def _identity(source: str, version: int) -> object:
    if not source or sources.is_remote(source):
        return source
    return [stamp(path) for path in files_of(source, version)]


def files_of(source: str, version: int) -> list[Path]:
    return local_files(source, follow_links=version > 1)


def _optional_settings(data: DataConfig) -> list[object]:
    """Only those that are set, so that a new key leaves the names of older entries alone."""
    pairs = data.pairs and data.pairs.model_dump(exclude={"validation"}, exclude_none=True)
    chat = data.chat and data.chat.signature()
    keys = {"encoding", "format", "quoting", "bad_records"}
    reading = data.model_dump(include=keys, exclude_defaults=True)
    clean = data.cleaning and {"clean": data.cleaning.model_dump(exclude_defaults=True)}
    return [settings for settings in (pairs, chat, reading, clean) if settings]


def _tokenizer_files(tokenizer: TokenizerConfig) -> dict[str, str]:
    return tokenizer.paths() if isinstance(tokenizer, TokenizerFiles) else {}


def _vocabulary_settings(run: RunConfig, version: int) -> object:
    if not isinstance(run.tokenizer, TrainedVocabulary):
        return _tokenizer_settings(run.tokenizer)
    corpora = [_document_settings(part, version) for part in run.whole.parts]
    return run.tokenizer.model_dump(), corpora


def _tokenizer_settings(tokenizer: TokenizerConfig) -> object:
    if isinstance(tokenizer, TokenizerOfWeights):
        return tokenizer.weights, [stamp(path) for path in local_weights(tokenizer.weights)]
    if not isinstance(tokenizer, TokenizerFiles):
        return tokenizer
    paths = _tokenizer_files(tokenizer).values()
    return [stamp(Path(path).expanduser()) for path in paths], tokenizer.end_token


def stamp(path: Path) -> object:
    if not path.exists():
        return str(path)
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns
