"""YAML as people type it: with tabs and 1e-4, within limits, and with errors that give the line."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from snakelm.console import warn
from snakelm.errors import UserError
from snakelm.typed import SETTINGS_BYTES, decode_typed, read_typed, shown

MAX_DEPTH = 32
MAX_VALUES = 50_000  # with aliases written out
_NUMBER_CHARACTERS = 100
_INT, _FLOAT, _STR = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "str"))
_NOT_DECIMAL = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:[\d._]+)+)")
_QUOTE = "If it is text, put it in 'single quotes'."
_REMEDIES = {  # by a phrase in PyYAML's message
    "mapping values are not": "Check the indentation, and quote text that holds a colon.",
    "escape": "Put text with backslashes in 'single quotes'.",
    "quoted scalar": "Close the quotes.",
    "flow": "Close the bracket, check the commas, and quote text that holds punctuation.",
    "simple key": "Write `key: value`, with a plain colon and a space after it.",
    "single document": "Remove the --- between them.",
    "block": "Indent the keys of one section alike, and quote text that holds punctuation.",
}


class _Extent(NamedTuple):
    """Of a node with its aliases written out."""

    values: int
    characters: int
    depth: int


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note="ours")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.doubts: list[tuple[int, str]] = []  # by line
        self._text, self._keeps_tabs = text, False
        self._indented_with: set[str] = set()
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._composed = 0

    def peek(self, index: int = 0) -> str:
        """Outside quotes and blocks of text, a tab is a space."""
        character = self._text[self.index + index : self.index + index + 1] or "\0"
        return " " if character == "\t" and not self._keeps_tabs else character

    def fetch_flow_scalar(self, style: str) -> None:
        self._keeps_tabs = True
        super().fetch_flow_scalar(style)
        self._keeps_tabs = False

    def fetch_block_scalar(self, style: str) -> None:
        self._keeps_tabs = True
        super().fetch_block_scalar(style)
        self._keeps_tabs = False

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        if self.flow_level or self.peek() == "\0":
            return
        if (before := self._text[self.index - self.column : self.index]).isspace():
            self._indented_with |= set(before)
        if len(self._indented_with) > 1:  # how deep a line looks then depends on the editor
            problem = "the file is indented with both tabs and spaces. Use spaces only."
            raise _refusal(problem, self.get_mark())

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self._depth, self._composed = self._depth + 1, self._composed + 1
        _check_extent(_Extent(self._composed, 0, self._depth), mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node not in self._extents:
            raise _refusal("this alias stands inside its own anchor. Write the value out.", mark)
        if not is_alias:
            if isinstance(node, yaml.MappingNode):
                _join_numbers(node)
                _check_keys(node)
            self._extents[node] = self._measure(node)
            _check_extent(self._extents[node], mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value), 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [each for pair in node.value for each in pair] if is_mapping else node.value
        parts = [self._extents.get(child) or self._measure(child) for child in children]
        return _Extent(
            1 + sum(part.values for part in parts),
            sum(part.characters for part in parts),
            1 + max((part.depth for part in parts), default=0),
        )

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        is_number = node.tag in (_INT, _FLOAT) and isinstance(node, yaml.ScalarNode)
        too_large = f"this number is too large. {_QUOTE}"
        if is_number and len(node.value) > _NUMBER_CHARACTERS:
            raise _refusal(too_large, node.start_mark)
        try:
            value = super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            kind = node.tag.rpartition(":")[2]
            what = shown(node.value) if isinstance(node.value, str) else "this"
            raise _refusal(f"{what} is not a valid {kind}. {_QUOTE}", node.start_mark) from None
        if isinstance(value, int) and abs(value) >= 2**64:
            raise _refusal(too_large, node.start_mark)
        if is_number and _NOT_DECIMAL.fullmatch(node.value):
            base = 60 if ":" in node.value else 8
            if base == 60 or abs(value) >= 8:
                doubt = f"YAML reads {node.value} in base {base}, as {value}"
                self.doubts.append((node.start_mark.line + 1, doubt))
        return value


def _check_extent(extent: _Extent, mark: Any) -> None:
    if extent.depth > MAX_DEPTH:
        raise _refusal(f"this is nested more than {MAX_DEPTH} deep. Check the brackets.", mark)
    if extent.values > MAX_VALUES or extent.characters > SETTINGS_BYTES:
        raise _refusal(
            f"with its aliases written out, the file has over {MAX_VALUES:,} values or "
            f"{SETTINGS_BYTES // 2**20} MiB. Use fewer aliases, or a prompts_file.",
            mark,
        )


def _check_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(f"a key should be a word, not a bracket. {_QUOTE}", key.start_mark)
        if key.value in lines:
            problem = f"the key {key.value} appears twice; keep this one or line {lines[key.value]}"
            raise _refusal(problem, key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _join_numbers(mapping: yaml.MappingNode) -> None:
    """In `{split: 949,50,1}` YAML sees three keys, two of them without a value."""

    def is_numeric(node: yaml.Node) -> bool:
        is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return is_plain and bool(re.fullmatch(r"[\d.,]{1,100}", node.value))

    pairs: list[tuple[yaml.Node, yaml.Node]] = []
    for key, value in mapping.value:
        is_bare = mapping.flow_style and value.value == "" and value.style is None
        if pairs and is_bare and is_numeric(key) and is_numeric(first := pairs[-1][1]):
            text = f"{first.value},{key.value}"
            pairs[-1] = pairs[-1][0], yaml.ScalarNode(_STR, text, first.start_mark, key.end_mark)
        else:
            pairs.append((key, value))
    mapping.value = pairs


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 takes 1e-4 for text. People mean a number.
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        _FLOAT, re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d{1,3}$"), list("-+.0123456789")
    )

_warn_once = functools.cache(warn)


def parse_yaml(content: str | bytes, origin: object) -> Any:
    text = decode_typed(content, origin) if isinstance(content, bytes) else content
    try:
        loader = _Loader(text)
        values = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{origin}{_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{origin}, line {line}: YAML allows no character U+{error.character:04X}. Remove it."
        ) from None
    except (ValueError, OverflowError):  # as for "\UFFFFFFFF"
        raise UserError(f"{origin}, line {loader.line + 1}: this is not YAML. {_QUOTE}") from None
    for line, doubt in loader.doubts[:10]:
        _warn_once(f"{origin}, line {line}: {doubt}. Write the number that you mean in decimal.")
    return values


def _explain(error: yaml.MarkedYAMLError) -> str:
    place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    if error.note:
        return f"{place}: {error.problem}"
    context = f" {error.context}" if error.context else ""
    if context and error.context_mark:
        context += f" from line {error.context_mark.line + 1}"
    text = f"{error.problem}{context}"
    remedy = next((each for phrase, each in _REMEDIES.items() if phrase in text), _QUOTE)
    return f"{place}: {text}. {remedy}"


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_typed(path, SETTINGS_BYTES), path)
    if not isinstance(values, dict | None):
        raise UserError(
            f"{path}, line 1: the file should hold keys and values, as in `key: value`, with a "
            "space after the colon"
        )
    return values or {}


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class Written(NamedTuple):
    line: int
    text: str | None  # of a single value, as it was typed
    value: Any


class Source:
    """A YAML file read once more, to say where a mistake stands."""

    def __init__(self, path: Path) -> None:
        try:
            self._root = None
            if path.is_file():  # a pipe cannot be read twice
                self._root = _Loader(read_typed(path, SETTINGS_BYTES)).get_single_node()
        except (UserError, yaml.YAMLError, OSError, ValueError, OverflowError):
            pass

    def find(self, keys: Sequence[object]) -> Written | None:
        """None if the file does not have these keys, one inside the other."""
        node: Any = self._root
        line = 0
        for key in keys:
            entries = {}
            if isinstance(node, yaml.MappingNode):
                entries = {name.value: (name, value) for name, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                entries = {str(index): (value, value) for index, value in enumerate(node.value)}
            if str(key) not in entries:
                return None
            name, node = entries[str(key)]
            line = name.start_mark.line + 1
        if not isinstance(node, yaml.ScalarNode):
            return Written(line, None, None) if line else None
        try:
            return Written(line, node.value, _Loader("").construct_document(node))
        except yaml.YAMLError:
            return None
