"""config.json and generation_config.json, to and from a ModelConfig."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from snakelm.checkpoint.formats.huggingface.families import FAMILIES
from snakelm.config import ModelConfig
from snakelm.config.section import validate
from snakelm.errors import UserError

CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_NEVER_IMPLEMENTED = ("quantization_config", "pruned_heads")


def read_config(folder: Path) -> ModelConfig:
    """Refuses any setting under which transformers would compute something else than we do."""
    path = folder / CONFIG
    theirs = read_json(path)

    def require(key: str, value: Any, implemented: Collection[Any]) -> None:
        if value not in list(implemented):
            raise UserError(
                f"{path}: {key} is {json.dumps(value)}, and snakelm implements only "
                f"{' or '.join(map(json.dumps, implemented))}. Use another model."
            )

    names = {family.model_type: name for name, family in FAMILIES.items()}
    require("model_type", theirs.get("model_type"), names)
    ours = {"family": names[theirs["model_type"]]}
    family = FAMILIES[ours["family"]]
    for key in _NEVER_IMPLEMENTED:
        require(key, theirs.get(key) or None, [None])
    for key, value in family.fixed.items():
        require(key, theirs.get(key, value), [value])
    for field, setting in family.settings.items():
        value = theirs.get(setting.key, setting.default)
        if setting.meanings:
            require(setting.key, value, setting.meanings)
            value = setting.meanings[value]
        if value is not None:
            ours[field] = value
    return validate(ModelConfig, ours | family.read_settings(theirs, require), path)


def write_config(folder: Path, config: ModelConfig, dtype: str, end_id: int | None) -> None:
    family = FAMILIES[config.family]
    ours = config.model_dump()
    ours |= {key: config.dropout for key in ours if key.endswith("_dropout") and ours[key] is None}
    theirs = {"model_type": family.model_type, "architectures": [family.class_name], "dtype": dtype}
    for field, setting in family.settings.items():
        spellings = (key for key, value in (setting.meanings or {}).items() if value == ours[field])
        theirs[setting.key] = next(spellings, ours[field])
    tokens = family.token_ids(config, end_id)
    described = {key: token for key, token in tokens.items() if key != "pad_token_id"}
    write_json(folder / CONFIG, theirs | family.fixed | described | family.write_settings(config))
    write_json(folder / _GENERATION_CONFIG, tokens)


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a JSON object. Copy or download it again.")
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
