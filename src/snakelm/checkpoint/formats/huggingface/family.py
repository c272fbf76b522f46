"""What there is to say about a `model_type`: what transformers calls its settings and weights."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from snakelm.checkpoint.parts import Array
from snakelm.config import ModelConfig
from snakelm.tokenizers.tokenizer import AnyTokenizer

Config = TypeVar("Config", bound=ModelConfig)

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")

HEAD = "lm_head.weight"
ABSENT = object()  # the value of a key that a file leaves out, where null means something else

# (key, value, the values that we implement). It raises a UserError that names the file. Words in
# the place of those values describe them, where the caller has found that this is not one.
Require = Callable[[str, Any, Collection[Any]], None]


@dataclass(frozen=True)
class Setting:
    key: str  # in config.json
    default: Any  # transformers' own, for files that leave the key out
    meanings: dict[str, str] | None = None  # their values and ours. An export takes the first


@dataclass(frozen=True)
class Module:
    name: str  # `{}` stands for the layer, and a second for the expert
    transposed: bool = False  # its matrix is stored [in, out]
    segments: tuple[int, ...] = ()  # that it holds of a fused weight, if not all


@dataclass(frozen=True)
class Family(Generic[Config]):
    """One whose files these tables do not fully describe overrides the methods."""

    model_type: str
    class_name: str
    settings: dict[str, Setting]  # by the field of its config class
    family: str  # ours, which may stand for several of their types
    prefix: str  # of every name but HEAD, unless the model was saved without its output layer
    fixed: dict[str, Any]  # keys that we implement at this value alone, which is their default
    modules: dict[str, Module]
    copies: dict[str, str]  # tensors that a file may hold a second time, and their originals
    buffers: tuple[str, ...]  # endings of the names of tensors that are not weights
    aliases: dict[str, str] = field(default_factory=dict)  # their `attribute_map`
    unset: tuple[str, ...] = ()  # keys that we implement only where they are absent, null or false

    def is_for(self, config: Config) -> bool:
        """Whether it is among the types to ask. All that `can_hold` a model name it alike."""
        return config.family == self.family

    def can_hold(self, config: Config) -> bool:
        """Whether it has keys for all that this model computes."""
        return True

    def options_of(self, config: Config) -> str:
        """The keys of a model that no type can hold, which are the reason."""
        return ""

    def loads_everywhere(self, config: Config) -> bool:
        """If not, it is chosen only for a model that came as this type."""
        return True

    def copies_in(self, config: Config) -> dict[str, str]:
        return self.copies

    def resolve_aliases(self, theirs: dict[str, Any]) -> dict[str, Any]:
        """As in transformers, an alias wins over the key that it stands for."""
        aliased = {key: theirs[alias] for alias, key in self.aliases.items() if alias in theirs}
        return theirs | aliased

    def as_released(self, name: str, array: Array) -> dict[str, Array]:
        """A stored tensor as those that `tensors_of` names, if a file may have another form."""
        return {name: array}

    def place_of(self, weight: str) -> tuple[str, bool]:
        """Their name, less the prefix, for one of our weights, and whether it is transposed."""
        path, _, kind = _LAYER.sub("{}", weight).rpartition(".")
        module = self.modules[path]
        name = module.name.format(*_LAYER.findall(weight))
        return f"{name}.{kind}", module.transposed and kind == "weight"

    def tensors_of(self, weight: str, config: Config) -> list[Module]:
        """Those that hold one of our weights, each with its whole name."""
        return [Module(*self.place_of(weight))]

    def read_settings(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        """Fields of its config class, besides those in `settings`."""
        return {}

    def read_window(self, theirs: dict[str, Any], require: Require) -> dict[str, Any]:
        """Fields for sliding-window attention. A type without it would still cut its KV cache."""
        require("sliding_window", theirs.get("sliding_window") or None, [None])
        for kind in self.layer_types(theirs):
            require("an entry of layer_types", kind, ["full_attention"])
        return {}

    @staticmethod
    def layer_types(theirs: dict[str, Any]) -> list[Any]:
        kinds = theirs.get("layer_types") or []
        return kinds if isinstance(kinds, list) else [kinds]

    def write_settings(self, config: Config) -> dict[str, Any]:
        """Keys of config.json, besides those in `settings`."""
        return {}

    def token_ids(self, config: Config, end_id: int | None) -> dict[str, int | None]:
        """For generation_config.json. `end_id` is the tokenizer's."""
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end_id)

    def save_tokenizer(self, tokenizer: AnyTokenizer, config: Config, folder: Path) -> None:
        """For a tokenizer that did not come with the model, and may lack what the family needs."""
        tokenizer.save(folder)
