"""Which YAML files define a task of lm-evaluation-harness. Imports neither it nor torch."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import yaml

from snakelm.config.mistakes import nearest, suggest
from snakelm.core.console import say
from snakelm.core.errors import MissingInput, UserError
from snakelm.core.files import write_text
from snakelm.core.text import SETTINGS_BYTES, read_user_text

HARNESS_VERSION = "0.4.13"  # exact, since its prompts change between releases
_STRUCTURE = ("class", "group", "task_list")  # keys that the harness takes out of a task's
_DATA_FORMATS = ("json", "csv", "parquet", "text", "arrow")


class Definition(NamedTuple):
    kind: Literal["TASK", "GROUP", "TAG"]
    file: str | None  # a tag has none
    members: list[str]
    refusal: str | None = None


def is_file_name(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or "/" in name


def require_harness() -> None:
    try:
        found = metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        found = None
    if found != HARNESS_VERSION:
        problem = f"this Python has {found}" if found else "it is not installed"
        raise UserError(
            f"tasks need lm-evaluation-harness {HARNESS_VERSION}, and {problem}. Install the extra "
            "with `pip install '.[evaluate]'` in snakelm's source folder, or without PyTorch, "
            f"`pip install lm_eval=={HARNESS_VERSION} 'datasets>=4'`."
        )


def resolve(name: str) -> dict[str, Definition]:
    """A task, group or tag, or a YAML file's, and after it all that it holds."""
    require_harness()
    own = _own_definitions(name)
    for file in (Path(each.file) for each in own.values() if each.file):
        _check(file)
    origin, waiting = (f"{name}: ", [next(iter(own))]) if own else ("", [name])
    found: dict[str, Definition] = {}
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        if name not in own and name not in _shipped():
            near = nearest(name, [*own, *_shipped()])
            hint = f"Did you mean {near}?" if near else "Name one, or a task's YAML file."
            raise UserError(
                f"{origin}the harness has no task {name}. {hint} `lm-eval ls tasks` lists them."
            )
        found[name] = own.get(name) or Definition(*_shipped()[name])
        if refusal := found[name].refusal:
            raise UserError(f"{origin}the task {name} {refusal}.")
        waiting += found[name].members
    return found


def own_files(name: str) -> list[Path]:
    """The user's files behind a task: its YAML, what that includes or calls, and its data."""
    found: list[Path] = []
    for file in (Path(each.file) for each in _own_definitions(name).values() if each.file):
        values = _read(file, found)
        found += _data_files(values, file)
    return list(dict.fromkeys(found))


def _own_definitions(name: str) -> dict[str, Definition]:
    """That of a YAML file, and then those of a group's members that the files beside it define."""
    if not is_file_name(name):
        return {}
    file = Path(name).expanduser().absolute()
    if not file.is_file():
        raise MissingInput(f"there is no task file {name}. Check the path.")
    if not (index := _index([(file, _read(file))])):
        raise UserError(f"{file} names no task. Give it `task: NAME`, or `group: NAME`.")
    top = next(iter(index))
    own, waiting = {top: index[top]}, list(index[top].members)
    beside = _index(_readable(_beside(file))) if waiting else {}
    while waiting:
        if (member := waiting.pop()) in beside and member not in own:
            own[member] = beside[member]
            waiting += own[member].members
    return own


def _check(file: Path) -> None:
    from lm_eval.config import TaskConfig

    if "class" in (values := _read(file)):
        return
    if "group" in values:
        if not (isinstance(values.get("task"), list) and values["task"]):
            raise UserError(f"{file}: a group lists its members, as in `task: [piqa, sciq]`.")
        return
    known = [field.name for field in fields(TaskConfig)]
    for key in values:
        if key not in (*known, *_STRUCTURE):
            raise UserError(f"{file}: a task has no key {key}. {suggest(str(key), known)}")
    for keys in (("dataset_path", "custom_dataset"), ("test_split", "validation_split")):
        if not any(map(values.get, keys)):
            raise UserError(f"{file}: the task has no examples. Give it {' or '.join(keys)}.")
    _data_files(values, file)


def _data_files(values: dict[str, Any], file: Path) -> list[Path]:
    """Of a data set on this machine. As in the harness, paths start at the working folder."""
    source, arguments = str(values.get("dataset_path")), values.get("dataset_kwargs") or {}
    if not isinstance(arguments, dict):
        raise UserError(f"{file}: dataset_kwargs holds keys, such as data_files.")
    if source not in _DATA_FORMATS:  # a name on the hub, or a folder
        return sorted(path.absolute() for path in Path(source).rglob("*") if path.is_file())
    found: list[Path] = []
    for pattern in _strings(arguments.get("data_files") or "**"):
        if "://" in pattern:
            continue
        where = Path(arguments.get("data_dir") or "", pattern)
        if where == Path("**"):
            raise UserError(f"{file}: name the task's data, with dataset_kwargs.data_files.")
        matches = map(Path, sorted(glob.glob(str(where), recursive=True)))  # noqa: PTH207
        if not (files := [path.absolute() for path in matches if path.is_file()]):
            raise MissingInput(
                f"{file}: there is no data file {where}. A relative path starts at {Path.cwd()}."
            )
        found += files
    return found


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [s for each in value for s in _strings(each)] if isinstance(value, list) else [str(value)]
    )


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Notes each `!function`, and imports none."""

    functions: list[str]

    def construct_function(self, node: yaml.ScalarNode) -> str:
        self.functions.append(node.value)
        return str(node.value)


_Loader.add_constructor("!function", _Loader.construct_function)


@cache
def _parse(text: str) -> tuple[Any, list[str]]:
    """Thousands of the harness's files include the same few."""
    loader = _Loader(text)
    loader.functions = []
    return loader.get_single_data(), loader.functions


def _read(
    file: Path, used: list[Path] | None = None, within: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """With what it includes. The files that it needs are added to `used`."""
    try:
        values, functions = _parse(read_user_text(file, SETTINGS_BYTES))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{file}{f', line {mark.line + 1}' if mark else ''}: this is not YAML "
            f"({getattr(error, 'problem', 'a control character')}). Indent with spaces, and put "
            "text with {{ or a colon in quotes."
        ) from None
    if not isinstance(values, dict):
        raise UserError(f"{file} should hold keys and values, as in `task: NAME`.")
    if used is not None:
        modules = (name.rpartition(".")[0].replace(".", "/") for name in functions)
        used += [file, *filter(Path.is_file, (file.parent / f"{name}.py" for name in modules))]
    merged: dict[str, Any] = {}
    for name in _strings(values.get("include", [])):
        if (included := Path(os.path.normpath(file.parent / name))) in within:
            raise UserError(f"{file} includes {name}, which includes it in turn. Remove one.")
        merged |= _read(included, used, (*within, file))
    return merged | {key: value for key, value in values.items() if key != "include"}


def _beside(file: Path) -> list[Path]:
    return sorted([*file.parent.glob("*.yaml"), *file.parent.glob("*.yml")])


def _readable(files: Iterable[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in files:
        with suppress(UserError):
            yield file, _read(file)


def _index(files: Iterable[tuple[Path, dict[str, Any]]]) -> dict[str, Definition]:
    """By the harness's rules: the first to take a name keeps it."""
    index: dict[str, Definition] = {}
    for file, values in files:
        is_group = "group" in values and "class" not in values
        name = values.get("group" if is_group else "task")
        if not isinstance(name, str) or name in index:
            continue
        if is_group:
            index[name] = Definition("GROUP", str(file), list(_members(values)), _refusal(values))
            continue
        index[name] = Definition("TASK", str(file), [], _refusal(values))
        for tag in _strings(values.get("tag") or []):
            if index.setdefault(tag, Definition("TAG", None, [])).kind == "TAG":
                index[tag].members.append(name)
    return index


def _members(group: dict[str, Any]) -> Iterator[str]:
    """Those that are defined elsewhere."""
    for member in group["task"] if isinstance(group.get("task"), list) else ():
        if not isinstance(member, dict):
            yield str(member)
        elif "group" in member:
            yield from _members(member) if "task" in member else [str(member["group"])]
        elif not member.keys() & {"dataset_path", "custom_dataset"}:
            yield str(member.get("task"))


def _refusal(values: dict[str, Any]) -> str | None:
    if values.get("unsafe_code"):
        return (
            "would run code that the model writes, which snakelm never does. Point the harness "
            "at `snakelm serve` from a sandbox"
        )
    if values.get("doc_to_image") or values.get("doc_to_audio"):
        return "needs a model of images or sound. Choose a task of text"
    return None


def _shipped_folder() -> Path:
    spec = util.find_spec("lm_eval")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "tasks"


@cache
def _shipped() -> dict[str, Any]:
    """The harness's 14,000 files are read once for each user. Its own index is not kept."""
    folder = _shipped_folder()
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))  # noqa: PTH111
    digest = hashlib.sha256(repr((str(folder), Definition._fields)).encode()).hexdigest()[:16]
    kept = home / "snakelm" / f"tasks-{HARNESS_VERSION}-{digest}.json"
    with suppress(OSError, ValueError):
        return dict(orjson.loads(kept.read_bytes()))
    say("listing the harness's tasks, which is needed only once")
    index = _index(_readable(sorted(folder.rglob("*.yaml"), key=Path.as_posix)))
    _parse.cache_clear()
    with suppress(OSError):
        write_text(kept, orjson.dumps(index, default=list).decode())
    return index
