"""Writes keys-and-flags.md from the config classes and the command line. `make docs` runs it.

A key's description is the docstring under its field. Pydantic could read those itself, but would
then parse the source at every import.
"""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.cli import get_docs_for_click

from snakelm.cli import app
from snakelm.cli.preprocess import _parser as preprocess_parser
from snakelm.config import ModelConfig, RunConfig
from snakelm.config.project import ProjectConfig
from snakelm.config.site import SiteConfig
from snakelm.hardware.table import DeviceSpec
from snakelm.report.published import Published

PAGE = Path(__file__).with_name("keys-and-flags.md")
FILES: dict[str, tuple[type[BaseModel], str]] = {
    "Run files": (RunConfig, "`config/runs/RUN.yaml`. `--set train.steps=20` overrides a key."),
    "The site file": (SiteConfig, "`config/site.yaml` describes your machines."),
    "The project file": (ProjectConfig, "`config/config.yaml`. `--config` overrides a key."),
    "The device table": (DeviceSpec, "An entry of `config/devices.yaml`, under a device's name."),
    "Published results": (Published, "An entry of `config/published.yaml`, under any name."),
}
INTRODUCTION = """\
# Keys and flags

Every key and every command. `make docs` writes this page from the source, so edit it there.
A key that has no default may be left out, unless it is marked as required.
"""
TYPE_NAMES = {
    "integer": "integer",
    "number": "number",
    "boolean": "`true`, `false`",
    "string": "text",
    "array": "list",
    "object": "mapping",
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def page() -> str:
    links = [f"[{title}](#{title.lower().replace(' ', '-')})" for title in (*FILES, "Commands")]
    parts = [INTRODUCTION, " · ".join(links) + "\n"]
    shown: dict[type[BaseModel], str] = {}
    for title, (root, preface) in FILES.items():
        parts += [f"## {title}\n\n{preface}\n", *tables(root, "", shown)]
    return "\n".join([*parts, "## Commands\n", *commands()])


def tables(section: type[BaseModel], path: str, shown: dict[type[BaseModel], str]) -> Iterator[str]:
    """A section's keys, and then its subsections. `shown` has the path of each earlier one."""
    if section in shown:
        yield f"It has the keys of `{shown[section]}`.\n"
        return
    shown[section] = path
    yield table(section, section.model_fields)
    fields = dict(section.model_fields)
    for family, variant in section.variants().items() if section is ModelConfig else ():
        fields |= variant.model_fields
        if own := [name for name in own_keys(variant) if name != "family"]:
            yield f"With `family: {family}`, these keys are added or differ:\n"
            yield table(variant, own)
    for name, field in fields.items():
        inner_path = f"{path}.{name}{entry_of(field.annotation)}".lstrip(".")
        if alternatives := list(sections_in(field.annotation)):
            yield f"### `{inner_path}`\n"
        for inner in alternatives:
            if len(alternatives) > 1:
                yield f"{inspect.getdoc(inner)}\n"
            yield from tables(inner, inner_path, shown)


def own_keys(variant: type[ModelConfig]) -> list[str]:
    common = {name: repr(field) for name, field in ModelConfig.model_fields.items()}
    return [name for name, field in variant.model_fields.items() if repr(field) != common.get(name)]


def table(section: type[BaseModel], names: Iterable[str]) -> str:
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    derived = section.with_defaults({}) if issubclass(section, ModelConfig) else {}
    for name in names:
        takes = values(schema(section)["properties"][name])
        preset = "derived" if name in derived else default(section.model_fields[name])
        rows.append(row(f"`{name}`", takes, preset, description(section, name)))
    return "\n".join([*rows, ""])


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    is_class = get_origin(annotation) is None and isinstance(annotation, type)
    if is_class and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def entry_of(annotation: Any) -> str:
    """What stands in a path for an entry of a list or a mapping."""
    own = {list: ".N", dict: ".NAME"}.get(get_origin(annotation), "")
    return own or "".join(map(entry_of, get_args(annotation)))


def description(section: type[BaseModel], name: str) -> str:
    for base in section.__mro__[: section.__mro__.index(BaseModel)]:
        if text := field_docstrings(base).get(name):
            return text
    raise ValueError(f"{section.__name__}.{name} has no description. Put a docstring under it.")


@cache
def field_docstrings(section: type) -> dict[str, str]:
    found = {}
    for first, second in pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        match first, second:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


@cache
def schema(section: type[BaseModel]) -> dict[str, Any]:
    return section.model_json_schema()


def values(kind: dict[str, Any]) -> str:
    """What a key takes, from its JSON schema."""
    if choices := kind.get("anyOf") or kind.get("oneOf"):
        return ", ".join(dict.fromkeys(filter(None, map(values, choices))))
    if "$ref" in kind:
        return "section"
    if words := kind.get("enum") or ([kind["const"]] if "const" in kind else []):
        return ", ".join(f"`{word}`" for word in words)
    bounds = [f"{sign} {number(kind[key])}" for key, sign in BOUNDS.items() if key in kind]
    return f"{TYPE_NAMES.get(kind['type'], '')} {', '.join(bounds)}".strip()


def number(value: float) -> str:
    is_large_power = isinstance(value, int) and value >= 1 << 16 and value.bit_count() == 1
    return f"2^{value.bit_length() - 1}" if is_large_power else f"{value:g}"


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    has_own_table = any(sections_in(field.annotation)) and not isinstance(value, str)
    if has_own_table or value in (None, "", [], {}):
        return ""
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def commands() -> Iterator[str]:
    group = typer.main.get_command(app)
    yield "`snakelm --version` prints the version, and each command takes `--help`.\n"
    for name, command in group.commands.items():
        if command.hidden:
            continue
        context = typer.Context(command, help_option_names=[])
        text = get_docs_for_click(obj=command, ctx=context, indent=2, call_prefix="snakelm")
        yield text.strip() + "\n"
        if name == "preprocess":  # it parses with argparse, as Megatron's script does
            yield "\n".join(["**Options**:\n", *preprocess_flags(), ""])


def preprocess_flags() -> Iterator[str]:
    for action in preprocess_parser()._actions[1:]:
        value = "|".join(action.choices) if action.choices else action.metavar
        usage = f"{', '.join(action.option_strings)} {value or ''}".strip()
        yield f"* `{usage}`" + (f": {action.help % vars(action)}" if action.help else "")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
