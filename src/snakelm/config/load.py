"""From a run file and `--set` overrides to a checked RunConfig, and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snakelm.config.addresses import keep_addresses, with_stand_ins, with_whole_addresses
from snakelm.config.data import DataConfig
from snakelm.config.evaluate import TextConfig
from snakelm.config.paths import shipped_project
from snakelm.config.run import RunConfig
from snakelm.config.section import dump_yaml, parse_yaml, read_yaml, suggest, validate
from snakelm.config.train import SET_BY_EPOCHS
from snakelm.core.errors import UserError

WITH_SOURCES = ("data", "evaluate")  # the sections that may hold a URL
_ORIGINS = ("dataset", "source", "prefix", "blend")


def load_run(path: Path | str, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a run file that describes its model. Each override has the form `train.steps=20`."""
    return parse_run(read_run(Path(path), overrides), path)


def read_run(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Its plain values, unchecked."""
    values = read_yaml(path)
    for override in overrides:
        _apply(values, override)
    return values


def parse_run(values: dict[str, Any], origin: object = "run") -> RunConfig:
    """Check a run given as plain values. Errors name `origin`."""
    if isinstance(data := values.get("data"), dict):
        if isinstance(blend := data.get("blend"), list):
            parts = [_filled_part(p, f"{origin}: data.blend.{i}") for i, p in enumerate(blend)]
            data = data | {"blend": parts}
        values = values | {"data": with_whole_addresses(_filled(data, f"{origin}: data"))}
    section = values.get("evaluate")
    if isinstance(section, dict) and isinstance(texts := section.get("texts"), dict):
        place = f"{origin}: evaluate.texts"
        texts = {name: _filled_text(text, f"{place}.{name}") for name, text in texts.items()}
        values = values | {"evaluate": section | {"texts": with_whole_addresses(texts)}}
    return validate(RunConfig, values, origin)


def _filled_text(text: Any, place: str) -> Any:
    """Of a named data set, only the keys that say how to read it."""
    if not isinstance(text, dict):
        return text
    filled = _filled(text, place).items()
    return {key: value for key, value in filled if key in text or key in TextConfig.model_fields}


def _filled(data: dict[str, Any], place: str) -> dict[str, Any]:
    """With the keys of the entry of config/datasets.yaml that it names."""
    if not data.get("dataset") or data.get("source"):
        return data
    datasets, name = read_table("datasets.yaml"), str(data["dataset"])
    if name not in datasets:
        raise UserError(
            f"{place}.dataset: {name} is not in config/datasets.yaml. " + suggest(name, datasets)
        )
    entry = datasets[name]
    if not data.keys() & {"prefix", "blend"}:  # so that a mistake is laid at the right file
        own = {key: value for key, value in entry.items() if key not in data or key == "source"}
        validate(DataConfig, own, "config/datasets.yaml", entry=name)
    for section in ("pairs", "chat"):
        if isinstance(entry.get(section), dict) and isinstance(data.get(section), dict):
            data = data | {section: entry[section] | data[section]}
    return entry | data


def _filled_part(part: Any, place: str) -> Any:
    """A blend has one split, which takes the place of a named data set's own."""
    if not isinstance(part, dict):
        return part
    if "split" in part:
        raise UserError(f"{place}.split: all of a blend is split alike. Give it as data.split.")
    filled = {key: value for key, value in _filled(part, place).items() if key != "split"}
    if filled.keys() & {"pairs", "chat"}:
        unit = "pairs" if "pairs" in filled else "conversations"
        raise UserError(f"{place}: {unit} cannot be blended. Name all their files in one source.")
    return filled


def dump_run(run: RunConfig) -> str:
    """The run with every default written out, as YAML that `load_run` reads.

    Those of `inference` are not, since a model's own settings or a glm_config.ini come first.
    Nor are those that `RunConfig.values` leaves out.
    A URL with a password or a query is read back whole only after `keep_secrets`.
    """
    inference = run.inference.model_dump(exclude_unset=True)
    return dump_yaml(public_values(run) | {"inference": inference})


def public_values(run: RunConfig) -> dict[str, Any]:
    """The run as plain values that anyone may read."""
    values = run.values()
    return values | {key: with_stand_ins(values[key]) for key in WITH_SOURCES}


def keep_secrets(run: RunConfig) -> None:
    """Store what `dump_run` leaves out, for this user and this working folder."""
    keep_addresses(run.model_dump(include=set(WITH_SOURCES)))


def read_table(name: str) -> dict[str, dict[str, Any]]:
    """The entries of config/NAME as shipped, overlaid by those in the working folder."""
    table: dict[str, dict[str, Any]] = {}
    for path in (shipped_project() / "config" / name, Path("config", name)):
        for key, entry in (read_yaml(path) if path.exists() else {}).items():
            if not isinstance(entry, dict):
                raise UserError(f"{path}: {key} should hold keys and values, not {entry!r}")
            table[str(key)] = entry
    return table


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"--set {override}: write it as KEY=VALUE, as in train.steps=20")
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    if sections == ["data"] and last in _ORIGINS:
        for replaced in (*_ORIGINS, "sha256", "members", "credit"):
            values.pop(replaced, None)
        if last != "blend":
            values.pop("stages", None)
    if sections == ["train"]:
        for replaced in {"steps": ("epochs",), "epochs": SET_BY_EPOCHS}.get(last, ()):
            values.pop(replaced, None)
    values[last] = parse_yaml(text, f"--set {key}")
