"""The runs in config/runs/, with the files and settings that each rule depends on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakelm.config import RunConfig, RunFolder, dump_run, load_run
from snakelm.config.section import suggest
from snakelm.console import warn
from snakelm.data.store import DataStore, check_local_inputs
from snakelm.errors import UserError
from snakelm.files import write_text
from snakelm.train.job import FIXED_KEYS, check_resumable, flat_settings, idle_changes

RUN_FILES = Path("config/runs")
RESULTS = Path("results")
RUN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


class Runs:
    """A run is read and checked when first asked for, so one bad file holds up no other run."""

    def __init__(self, store: DataStore) -> None:
        self.store = store
        self.asked_for: dict[str, RunConfig] = {}

    def __getitem__(self, name: str) -> RunConfig:
        if name not in self.asked_for:
            self.asked_for[name] = self._load(name)
        return self.asked_for[name]

    def _load(self, name: str) -> RunConfig:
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
        return self.store.tokenizer(self[name].tokenizer) / "tokenizer.json"

    def sharing(self, key: str) -> str:
        """A run that uses the data store's entry `key`. Any of them would make the same files."""
        for name, run in self._candidates():
            entries = [path.parent for path in self.store.events(run).values()]
            if key in (entry.name for entry in [*entries, self.store.tokenizer(run.tokenizer)]):
                return name
        raise UserError(f"no run in {RUN_FILES} uses {key}")

    def _candidates(self) -> Iterator[tuple[str, RunConfig]]:
        yield from list(self.asked_for.items())
        for name in run_names():
            with suppress(UserError):
                yield name, load_run(run_file(name))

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


def run_file(name: str) -> Path:
    return RUN_FILES / f"{name}.yaml"


def run_folder(name: str) -> RunFolder:
    return RunFolder(RESULTS / name)
