"""The runs in config/runs/, with the files and settings that each rule depends on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakelm.config import RunConfig, RunFolder, dump_run, load_run
from snakelm.config.section import suggest
from snakelm.config.site import SITE_FILE, SiteConfig, expand_path
from snakelm.console import warn
from snakelm.data.store import DataStore, check_local_inputs
from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.train.job import FIXED_KEYS, check_resumable, flat_settings, idle_changes

RUN_FILES = Path("config/runs")
RESULTS = Path("results")
RUN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


class Runs:
    """A run is read and checked when first asked for, so one bad file holds up no other run.

    With `resolved`, the copies that `write_config` made are read instead.
    """

    def __init__(self, store: DataStore, resolved: bool = False) -> None:
        self.store, self.resolved = store, resolved
        self.asked_for: dict[str, RunConfig] = {}

    def __getitem__(self, name: str) -> RunConfig:
        if name not in self.asked_for:
            self.asked_for[name] = self._load(name)
        return self.asked_for[name]

    def _load(self, name: str) -> RunConfig:
        if self.resolved:
            return load_run(run_folder(name).config)
        file = run_file(name)
        if not file.exists():
            raise UserError(f"there is no run file {file}. {suggest(name, run_names())}")
        if not re.fullmatch(RUN_NAME, name):
            raise UserError(f"rename {file}: use letters, digits, '_', '.' and '-'")
        run = load_run(file)
        try:
            check_local_inputs(run)
            check_resumable(run_folder(name), flat_settings(run))
        except UserError as error:
            raise type(error)(f"{file}: {error}") from None
        if notice := idle_changes(run_folder(name), flat_settings(run)):
            warn(notice)
        return run

    def write_config(self, name: str) -> None:
        """Steps read this resolved copy, since a run file may be edited while they queue."""
        write_text(run_folder(name).config, dump_run(self[name]))

    def token_files(self, name: str) -> list[str]:
        return [f"{self.store.token_prefix(self[name])}{suffix}" for suffix in (".bin", ".idx")]

    def tokenizer_file(self, name: str) -> Path:
        return self.store.tokenizer(self[name].tokenizer) / "tokenizer_config.json"

    def sharing(self, key: str) -> str:
        """A run that uses the data store's entry `key`. Any of them would make the same files."""
        for name, run in self._candidates():
            entries = [path.parent for path in self.store.events(run).values()]
            if key in (entry.name for entry in [*entries, self.store.tokenizer(run.tokenizer)]):
                return name
        raise UserError(f"no run in {RUN_FILES} uses {key}")

    def _candidates(self) -> Iterator[tuple[str, RunConfig]]:
        yield from list(self.asked_for.items())
        for name in begun_runs() if self.resolved else run_names():
            with suppress(UserError):
                yield name, load_run(run_folder(name).config if self.resolved else run_file(name))

    def settings(self, name: str, step: str) -> dict[str, Any]:
        """The settings whose change makes `step` run again. The layout is not among them."""
        run = self[name]
        fixed_or_steps = (*FIXED_KEYS, "train.steps")
        training = {k: v for k, v in flat_settings(run).items() if k in fixed_or_steps}
        training["tokens"] = self.store.token_prefix(run).parts[-2:]
        return {
            "pretrain": training,
            "gemm_profile": run.inference.model_dump(include={"tensor", "dtype"}),
            "inference": run.inference.model_dump(),
            # Else, after a failed continuation, the old report would pass for up to date.
            "report": training | run.inference.model_dump(),
        }[step]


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


def run_folder(name: str) -> RunFolder:
    return RunFolder(RESULTS / name)
