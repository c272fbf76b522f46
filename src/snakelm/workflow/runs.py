"""The runs in config/runs/: reading them, and the checks that come before their jobs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from snakelm.checkpoint.manifest import MANIFEST, list_checkpoints
from snakelm.checkpoint.sizing import architecture_of_run, known_context
from snakelm.checkpoint.trained import Trained
from snakelm.config import RunConfig, RunFolder, load_run
from snakelm.config.load import keep_secrets
from snakelm.config.paths import RESULTS, RUN_NAME, run_folder
from snakelm.config.points import sweep_points
from snakelm.config.section import suggest
from snakelm.config.site import SITE_FILE, SiteConfig, expand_path
from snakelm.config.tokenizer import TrainedVocabulary
from snakelm.config.twin import twin_of
from snakelm.core.console import some_of, warn
from snakelm.core.errors import MissingInput, UserError
from snakelm.data.sources.source import is_remote
from snakelm.data.store import DataStore, check_local_inputs, files_of, with_held_out
from snakelm.data.tokens.indexed import TokenFile, has_token_files, joint_fingerprint
from snakelm.data.vocabulary import tokenizer_of_run
from snakelm.infer.chat import prompting_of_run
from snakelm.infer.prompts import check_prompts, gather_prompts
from snakelm.models import architecture_of
from snakelm.steps.decompress_weights import has_used_its_weights
from snakelm.steps.download_evaluation import check_local_texts, check_task_files, tasks_of
from snakelm.steps.registry import Job, Step
from snakelm.steps.run_file import load_whole_run
from snakelm.steps.settings import CORPUS, changed_settings, write_request
from snakelm.train.begun import (
    Begun,
    changed_reading,
    check_same_corpus,
    data_version_of,
    record_corpus,
    store_of,
)
from snakelm.train.job import (
    cannot_resume,
    check_resumable,
    flat_settings,
    idle_changes,
    newest_manifest,
)
from snakelm.train.schedule import warmup_notice
from snakelm.train.starting import complete_model

RUN_FILES = Path("config/runs")


class Runs:
    """A run is read and checked when first asked for, so one bad file holds up no other run.

    With `resolved`, the copies that `write_config` made are read instead. The name
    RUN/rehearsal stands for a run's twin.
    """

    def __init__(self, store: DataStore, resolved: bool = False) -> None:
        self.store, self.resolved = store, resolved
        self.asked_for: dict[str, RunConfig] = {}
        self._described: dict[str, RunConfig] = {}

    def __getitem__(self, name: str) -> RunConfig:
        if name not in self.asked_for:
            self.asked_for[name] = self._load(name)
        return self.asked_for[name]

    def described(self, name: str) -> RunConfig:
        """As its file has it, whether or not the files that it names are there."""
        if name not in self._described:
            file = run_file(name)
            if not file.exists():
                raise UserError(f"there is no run file {file}. {suggest(name, run_names())}")
            if not re.fullmatch(RUN_NAME, name):
                raise UserError(f"rename {file}: use letters, digits, '_', '.' and '-'")
            self._described[name] = load_whole_run(file, store=self.store)
        return self._described[name]

    def _load(self, name: str) -> RunConfig:
        if self.resolved:
            return load_run(run_folder(name).requested)
        if real := run_folder(name).twin_of:
            return twin_of(self.described(real.name))
        file, run = run_file(name), self.described(name)
        try:
            version = data_version_of(run_folder(name))
            check_local_inputs(run, not has_used_its_weights(run, run_folder(name)), version)
            check_task_files(run)
            sweep_points(run)
            if run.trains:
                self._check_resumable(name, run)
        except UserError as error:
            raise type(error)(f"{file}: {error}") from None
        if run.trains and (notice := warmup_notice(run.train)):
            warn(f"{file}: {notice}")
        if notice := idle_changes(run_folder(name), flat_settings(run)):
            warn(notice)
        return run

    def write_config(self, name: str, run: RunConfig | None = None) -> None:
        if self.is_outdated_twin(name):  # it begins afresh, being nobody's result
            shutil.rmtree(run_folder(name).root)
        keep_secrets(run or self[name])
        write_request(run_folder(name), run or self[name])

    def store_of(self, name: str) -> DataStore:
        """Where the run's own token files and tokenizer are."""
        return store_of(self[name], run_folder(name), self.store)

    def job(self, step: Step, name: str, key: str = "", is_forced: bool = False) -> Job:
        is_stale = partial(self.is_stale, name, step.name)
        return Job(
            self[name], run_folder(name), self.store, key, is_stale, is_forced, self.resolved
        )

    def sharing(self, key: str) -> str:
        """A run that uses the data store's entry `key`. Any of them would make the same files."""
        for name, run in self._candidates():
            if key in (entry.name for _, entry in self.store.all_entries(run)):
                return name
        raise UserError(f"no run in {RUN_FILES} uses {key}")

    def _candidates(self) -> Iterator[tuple[str, RunConfig]]:
        yield from list(self.asked_for.items())
        for name in begun_runs() if self.resolved else run_names():
            with suppress(UserError):
                copy = run_folder(name).requested
                yield name, load_run(copy) if self.resolved else self.described(name)

    def check_prompts(self, name: str, run: RunConfig | None = None) -> None:
        """Before the hours of training or converting that come first."""
        run = run or self[name]
        try:
            store = store_of(run, run_folder(name), self.store)
            if tokenizer := tokenizer_of_run(run, store):
                context, config = known_context(run, store), complete_model(run, tokenizer)
                model = architecture_of(config.model_copy(update={"max_positions": context}))
                prompts = gather_prompts(run.inference, prompting_of_run(run, model, tokenizer))
                if context:
                    check_prompts(prompts, model, run.inference.max_new_tokens)
        except UserError as error:
            raise UserError(f"{run_file(name)}: {error}") from None

    def check_evaluation(self, name: str, run: RunConfig | None = None) -> None:
        """All that needs no network."""
        run = run or self[name]
        try:
            for task in tasks_of(run):
                task.check()
            check_local_texts(run, self.store)
            if run.evaluate.chat and run.evaluate.tasks and self._lacks_chat_template(run):
                raise UserError(
                    "evaluate.chat needs a chat template, and the run's tokenizer has none. Leave "
                    "it out, or name a chat model's tokenizer."
                )
            window = run.evaluate.window
            context = window and not run.model.has_encoder and known_context(run, self.store)
            if window and context and window > context:
                raise UserError(
                    f"evaluate.window ({window:,}) is longer than the model's {context:,} "
                    "positions. Lower it, or leave it out."
                )
        except UserError as error:
            raise UserError(f"{run_file(name)}: {error}") from None

    def _lacks_chat_template(self, run: RunConfig) -> bool:
        """Of a model to be trained, as far as is known yet. Conversations give it one."""
        if not run.trains or run.corpus.chat:
            return False
        if tokenizer := tokenizer_of_run(run, self.store):
            return not getattr(tokenizer, "chat_template", None)
        return run.tokenizer == "gpt2" or isinstance(run.tokenizer, TrainedVocabulary)

    def check_token_files(self, name: str) -> None:
        """Those that are there already, before training waits in the queue."""
        run, vocab_size = self[name], None
        with suppress(UserError):  # it is unknown until the tokenizer is there
            vocab_size = architecture_of_run(run, self.store_of(name)).vocab_size
        try:
            for prefix in with_held_out(run, self.store_of(name).token_prefixes(run)):
                if has_token_files(prefix):
                    tokens = TokenFile(prefix)
                    tokens.check_damage()
                    if vocab_size:
                        tokens.check_vocabulary(vocab_size)
        except UserError as error:
            raise UserError(f"{run_file(name)}: {error}") from None

    def check_training(self, name: str) -> None:
        """Before Snakemake deletes trained.json for a job that would be refused."""
        folder = run_folder(name)
        checkpoints = list_checkpoints(folder.checkpoints).values()
        if checkpoints and not newest_manifest(folder):
            raise UserError(
                f"no checkpoint is sound: {some_of([str(each / MANIFEST) for each in checkpoints])}"
                f" is damaged. Restore one, or move {folder.checkpoints} away to start again."
            )
        try:
            record_corpus(self[name], folder, self.store_of(name))
        except UserError as error:
            raise UserError(f"{run_file(name)}: {error}") from None

    def check_exportable(self, name: str) -> None:
        """Before Snakemake deletes model/, which may be the only copy."""
        run, folder = self[name], run_folder(name)
        if not run.trains:
            check_local_inputs(run)
        elif folder.model.exists() and folder.trained.exists():
            source = folder.checkpoints / Trained.read(folder.trained).checkpoint
            if not source.exists():
                raise UserError(
                    f"{folder.model} cannot be exported again, since {source} is gone. Undo any "
                    "change of export_dtype, and use `snakelm convert --dtype` for a copy."
                )

    def is_stale(self, name: str, step: str) -> bool:
        if self.resolved:
            return False
        folder = run_folder(name)
        is_unfinished = list_checkpoints(folder.checkpoints) and not folder.trained.exists()
        if step == "report" and is_unfinished and self[name].trains:
            return True  # further training has failed, and its edit may have been undone
        return self.is_outdated_twin(name) or bool(changed_settings(folder, step, self[name]))

    def is_outdated_twin(self, name: str) -> bool:
        """A twin is there to try the layout, so for it any change counts."""
        folder = run_folder(name)
        if not (folder.twin_of and folder.config.exists()):
            return False
        with suppress(UserError):  # by value, since a release may add keys
            return load_run(folder.config).model_dump() != self[name].model_dump()
        return True

    def _check_resumable(self, name: str, run: RunConfig) -> None:
        """Here, since a job would find out only after its wait in the queue."""
        folder = run_folder(name)
        has_checkpoints = bool(list_checkpoints(folder.checkpoints))
        if has_checkpoints and not Begun.of(folder):
            self._record_earlier_corpus(folder, run)
        check_same_corpus(run, folder)
        if not has_checkpoints:
            return
        prefixes = store_of(run, folder, self.store).token_prefixes(run)
        has_tokens = has_token_files(*prefixes)
        fingerprint = joint_fingerprint([*map(TokenFile, prefixes)]) if has_tokens else None
        check_resumable(folder, flat_settings(run), fingerprint)
        if has_tokens:
            return
        if changed := changed_settings(folder, CORPUS, run) or changed_reading(run, folder):
            raise cannot_resume(folder, [f"{key} is not what it was" for key in changed])

    def _record_earlier_corpus(self, folder: RunFolder, run: RunConfig) -> None:
        """Of a run without a record. The store vouches for files of the same size and time."""
        candidates = [run]
        with suppress(UserError):
            candidates.append(load_run(folder.config))
        for each in filter(lambda candidate: candidate.trains, candidates):
            with suppress(OSError, MissingInput):
                if record_corpus(each, folder, store_of(each, folder, self.store)):
                    return
        first = next(iter(list_checkpoints(folder.checkpoints).values())).stat().st_mtime
        local = [d.source for d in run.corpus.parts if d.source and not is_remote(d.source)]
        paths = [path for source in local for path in files_of(source, data_version_of(folder))]
        if newer := [str(path) for path in paths if path.stat().st_mtime > first]:
            warn(
                f"{some_of(newer)} was touched or edited after {folder.root} began, which has no "
                "checksum to tell which. To train on an edited corpus, use another name."
            )


def run_names() -> list[str]:
    return sorted(path.stem for path in RUN_FILES.glob("*.yaml"))


def begun_runs() -> list[str]:
    return sorted(path.parent.name for path in RESULTS.glob("*/config.yaml"))


def link_results(site: SiteConfig) -> None:
    """Targets are always under results/. Where the site keeps them elsewhere, that is a link."""
    target = expand_path(site.folders.results)
    if target.resolve() == RESULTS.resolve():
        return
    if RESULTS.is_symlink() or (RESULTS.exists() and any(RESULTS.iterdir())):
        raise UserError(
            f"{SITE_FILE}: folders.results is {target}, but the results are in "
            f"{RESULTS.resolve()}. Move them there and remove {RESULTS}, or change the key."
        )
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{SITE_FILE}: folders.results: {error}") from None
    with suppress(FileNotFoundError):
        RESULTS.rmdir()
    RESULTS.symlink_to(target.absolute())


def run_file(name: str) -> Path:
    return RUN_FILES / f"{name}.yaml"
