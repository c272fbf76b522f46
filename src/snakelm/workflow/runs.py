"""The runs in config/runs/, with the files and settings that each rule depends on."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from snakelm.config import RunConfig, RunFolder, load_run
from snakelm.config.section import suggest
from snakelm.data.store import DataStore, check_local_inputs
from snakelm.errors import UserError
from snakelm.train.job import FIXED_KEYS, check_resumable, flat_settings

RUN_FILES = Path("config/runs")
RUN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


class Runs:
    """`wanted` are checked at once. A mistake in another run's file stands in nobody's way."""

    def __init__(self, wanted: Iterable[str], results: Path, store: DataStore) -> None:
        self.wanted, self.results, self.store = list(dict.fromkeys(wanted)), results, store
        files = {path.stem: path for path in sorted(RUN_FILES.glob("*.yaml"))}
        self.configs: dict[str, RunConfig] = {}
        for name in [*self.wanted, *(other for other in files if other not in self.wanted)]:
            try:
                self.configs[name] = self._load(name, files)
            except UserError:
                if name in self.wanted:
                    raise

    def _load(self, name: str, files: Collection[str]) -> RunConfig:
        if name not in files:
            raise UserError(f"there is no run file {self.file(name)}. {suggest(name, files)}")
        if not re.fullmatch(RUN_NAME, name):
            raise UserError(f"rename {self.file(name)}: use letters, digits, '_', '.' and '-'")
        run = load_run(self.file(name))
        if name in self.wanted:
            try:
                check_local_inputs(run)
                check_resumable(self.folder(name), flat_settings(run))
            except UserError as error:
                raise UserError(f"{self.file(name)}: {error}") from None
        return run

    def __getitem__(self, name: str) -> RunConfig:
        return self.configs[name]

    @staticmethod
    def file(name: str) -> Path:
        return RUN_FILES / f"{name}.yaml"

    def folder(self, name: str) -> RunFolder:
        return RunFolder(self.results / name)

    def token_files(self, name: str) -> list[str]:
        return [f"{self.store.token_prefix(self[name])}{suffix}" for suffix in (".bin", ".idx")]

    def sharing(self, key: str) -> str:
        """A run that uses the data store's entry `key`. Any of them would make the same files."""
        for name, run in self.configs.items():
            entries = [path.parent for path in self.store.events(run).values()]
            if key in (entry.name for entry in [*entries, self.store.tokenizer(run.tokenizer)]):
                return name
        raise UserError(f"no run in {RUN_FILES} uses {key}")

    def settings(self, name: str, step: str) -> dict[str, Any]:
        """The settings whose change makes `step` run again. The layout is not among them."""
        run = self[name]
        fixed_or_steps = (*FIXED_KEYS, "train.steps")
        training = {k: v for k, v in flat_settings(run).items() if k in fixed_or_steps}
        return {
            "pretrain": training,
            "gemm_profile": run.inference.model_dump(include={"tensor", "dtype"}),
            "inference": run.inference.model_dump(),
            # Else, after a failed continuation, the old report would pass for up to date.
            "report": training | {"tokens": self.token_files(name), **run.inference.model_dump()},
        }[step]


def wanted_runs(targets: Iterable[str], results: Path, listed: Iterable[str]) -> list[str]:
    """The runs that Snakemake's targets name. No target means `all`, which means those listed."""
    names: list[str] = []
    for target in list(targets) or ["all"]:
        path = Path(target).absolute()
        if target == "all":
            names += listed
        elif results.absolute() in path.parents:
            names.append(path.relative_to(results.absolute()).parts[0])
    return names
