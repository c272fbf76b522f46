"""Reading YAML into strict sections, with errors that name the file and the key."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from snakelm.errors import UserError

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    """A group of settings: no unknown keys, no conversion between types, no later changes."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise _UnknownKey(str(key), cls.model_fields)
        return values


class _UnknownKey(ValueError):
    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__(f"unknown key. {suggest(key, known)}")
        self.key = key


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(names)}."


S = TypeVar("S", bound=BaseModel)


def validate(section: type[S], values: Any, origin: object) -> S:
    """Build `section` from `values`, or list what is wrong with them in `origin`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(f"{origin}: {_describe(e)}" for e in error.errors())) from None


def _describe(problem: Any) -> str:
    # Members of a union are tagged <like this>, and are no part of a key.
    place = [str(part) for part in problem["loc"] if not str(part).startswith("<")]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownKey):
        place.append(cause.key)
    if isinstance(cause, ValueError):
        text = str(cause)
    elif problem["type"] == "missing":
        text = "this key is required"
    elif problem["type"] == "model_type":
        text = f"should hold keys and values, not {problem['input']!r}"
    else:
        text = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"
    return f"{'.'.join(place)}: {text}" if place else text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value} appears twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 takes 1e-4 for text. People mean a number.
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}$"),
        list("-+.0123456789"),
    )


def parse_yaml(content: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} should hold keys and values, as in `key: value`")
    return values or {}


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
