"""The base of the versioned JSON files that one step leaves for later ones."""

from pathlib import Path
from typing import Any, ClassVar, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict

from snakelm.core.errors import NewerFormat, UserError
from snakelm.core.files import write_text

R = TypeVar("R", bound="Record")


class Record(BaseModel):
    REMEDY: ClassVar[str] = "Run the step that writes it again."  # for a damaged one

    model_config = ConfigDict(defer_build=True)  # a step uses few of those that it imports

    version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls: type[R], path: Path) -> R:
        try:
            values = orjson.loads(path.read_bytes())
            if not cls.is_intact(values):
                raise ValueError
            if values["version"] > cls.model_fields["version"].default:
                raise NewerFormat.of(path)
            return cls.model_validate(values, context={"path": path})
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. {cls.REMEDY}") from None

    @classmethod
    def read_if_there(cls: type[R], path: Path) -> R | None:
        return cls.read(path) if path.exists() else None

    @classmethod
    def read_if_sound(cls: type[R], path: Path) -> R | None:
        """None if it is missing or damaged. One from a newer release is still refused."""
        try:
            return cls.read(path)
        except NewerFormat:
            raise
        except UserError:
            return None

    @staticmethod
    def is_intact(values: dict[str, Any]) -> bool:
        """For a record that has a checksum."""
        return True
