"""An INI file whose values keep their line, which configparser does not tell."""

import re
from pathlib import Path
from typing import NamedTuple

from snakelm.errors import UserError
from snakelm.typed import SETTINGS_BYTES, read_typed, shown

_DEFAULT = "DEFAULT"  # its keys count in every section


class Entry(NamedTuple):
    line: int
    text: str


class Ini:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: dict[str, dict[str, list[Entry]]] = {}
        section = None
        for number, whole in enumerate(read_typed(path, SETTINGS_BYTES).split("\n"), 1):
            if not (line := whole.partition(";")[0].partition("#")[0].strip()):
                continue
            key, *value = re.split("[=:]", line, maxsplit=1)
            if header := re.match(r"\[(.+)\]", line):
                section = self.sections.setdefault(header[1].strip(), {})
            elif section is not None and key and value:
                section.setdefault(key.strip().lower(), []).append(Entry(number, value[0].strip()))
            else:
                raise UserError(
                    f"{path}, line {number}: this is not an INI file, at {shown(line)}. "
                    "Write a [section], and below it key=value on each line."
                )

    def has(self, section: str, key: str) -> bool:
        return bool(self._entries(section, key))

    def get(self, section: str, key: str) -> Entry | None:
        """A key that is repeated must have one value. Keys that nobody asks for are not judged."""
        entries = self._entries(section, key)
        for entry in entries:
            if entry.text != entries[0].text:
                raise UserError(
                    f"{self.path}, line {entry.line}: the key {key} appears twice in [{section}]; "
                    f"keep this one or line {entries[0].line}"
                )
        return entries[0] if entries else None

    def _entries(self, section: str, key: str) -> list[Entry]:
        if section not in self.sections:
            return []
        return self.sections[section].get(key) or self.sections.get(_DEFAULT, {}).get(key, [])
