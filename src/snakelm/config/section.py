"""Strict sections of settings, with errors that name the file, the line and the key."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from snakelm.config.dialect import dump_yaml as dump_yaml
from snakelm.config.dialect import parse_yaml as parse_yaml
from snakelm.config.dialect import read_yaml as read_yaml
from snakelm.config.mistakes import Source, describe, one_by_one
from snakelm.config.mistakes import suggest as suggest
from snakelm.core.errors import UserError

Seed = Annotated[int, Field(ge=0, lt=2**32)]

_MOST_MISTAKES = 20


class Section(BaseModel):
    """A group of settings: no unknown keys, no conversion between types, no later changes."""

    # A command uses few of the sections that it imports, so validators are built when needed.
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_headings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or not cls._is_heading(k)}

    @classmethod
    def _is_heading(cls, key: str) -> bool:
        """Of a section or a list, whose entries may all have been commented out."""
        default = cls.model_fields[key].default if key in cls.model_fields else None
        return isinstance(default, Section) or default in ([], {})


S = TypeVar("S", bound=BaseModel)


def validate(
    section: type[S],
    values: Any,
    origin: object,
    *,
    entry: str | None = None,
) -> S:
    """Build `section` from `values`, or list what is wrong with them in `origin`.

    `entry` is their key, if `origin` is a table of such sections.
    """
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = list(one_by_one(error.errors()))
    except UnicodeEncodeError as error:  # pydantic's, for a message with a lone surrogate in it
        raise UserError(
            f"{origin}: {error.object.encode(errors='backslashreplace').decode()}"
        ) from None
    source = Source(Path(str(origin))) if str(origin).endswith((".yaml", ".yml")) else None
    lines = []
    for problem in problems[:_MOST_MISTAKES]:
        line, text = describe(problem, section, source, () if entry is None else (entry,))
        if entry is None:
            lines.append(f"{origin}, line {line}: {text}" if line else f"{origin}: {text}")
        else:
            lines.append(f"{origin}: {entry}: {text}" + (f" (line {line})" if line else ""))
    if more := problems[_MOST_MISTAKES:]:
        lines.append(f"{origin}: and {len(more):,} more")
    raise UserError("\n".join(lines))
