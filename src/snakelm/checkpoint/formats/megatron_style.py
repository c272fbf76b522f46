"""What Megatron shares with its descendants, SAT and FasterTransformer: names and gaps."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snakelm.config import ModelConfig
from snakelm.config.model import AnyModelConfig
from snakelm.config.section import validate
from snakelm.core.errors import UserError
from snakelm.core.records import Record
from snakelm.models import Box, Weight
from snakelm.models.sharding import share_of

NOTES = "snakelm.json"

_MODULES = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "attention_norm": "input_layernorm",
    "attention.qkv": "attention.query_key_value",
    "attention.out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
    "final_norm": "final_layernorm",
}
# Megatron's, DeepSpeed's, FasterTransformer's, and SAT's further MLPs
_OF_EXPERTS = re.compile(r"[._](experts|router|moe)\.|dense_h_to_4h_\d")
_GLM_130B = {"hidden_size": 12288, "heads": 96, "seq_length": 2048}


class Notes(Record):
    """snakelm.json, beside weights that we wrote: what their format does not record."""

    model: AnyModelConfig


def noted_config(folder: Path) -> ModelConfig | None:
    return notes.model if (notes := Notes.read_if_there(folder / NOTES)) else None


def split_name(name: str) -> tuple[int | None, str]:
    """The layer of one of our weights, if it has one, and their name for the rest."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
    assert match
    layer, module, kind = match.groups()
    return int(layer) if layer else None, f"{_MODULES[module]}.{kind}"


def their_name(name: str) -> str:
    layer, rest = split_name(name)
    return rest if layer is None else f"layers.{layer}.{rest}"


def count_layers(keys: Iterable[str]) -> int:
    matches = (re.search(r"\blayers\.(\d+)\.", key) for key in keys)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def refuse_experts(keys: Iterable[str], origin: Path) -> None:
    """Ahead of other checks, which would only say that a dense model's MLP is missing."""
    if key := next(filter(_OF_EXPERTS.search, keys), None):
        raise UserError(
            f"{origin} holds a mixture of experts ({key}), which snakelm does not read in this "
            "format. Of such models, give a Hugging Face folder of type mixtral or qwen3_moe."
        )


def shard_box(name: str, weight: Weight, ranks: int, rank: int, vocabulary_rows: int) -> Box:
    """Unlike us, they copy the positions to each rank, and pad the vocabulary to suit the ranks."""
    if name == "positions.weight":
        return weight.whole
    if weight.real_rows:
        return share_of(range(vocabulary_rows), ranks, rank), *weight.whole[1:]
    return weight.box(ranks, rank)


def glm_config(
    recorded: Mapping[str, Any], assumed: Mapping[str, Any], ranks: int, folder: Path
) -> ModelConfig:
    """Where neither the files nor the user say, GLM-130B's own settings apply."""
    values = {"seq_length": _GLM_130B["seq_length"], **assumed, **recorded, "family": "glm"}
    if values["hidden_size"] == _GLM_130B["hidden_size"]:
        values.setdefault("heads", _GLM_130B["heads"])
    if "heads" not in values:
        raise UserError(
            f"{folder} does not record its number of attention heads. Give --heads, or "
            "model.heads in a run file."
        )
    config = validate(ModelConfig, values, folder)
    if config.heads % ranks:
        raise UserError(
            f"{folder} is split among {ranks} ranks, so it cannot have {config.heads} heads. "
            "Check --heads, or model.heads."
        )
    return config


def read_pointer(path: Path) -> str:
    """The iteration, or `release`, that a file such as `latest` names."""
    text = path.read_text(encoding="utf-8", errors="replace").strip()
    if not re.fullmatch(r"[0-9]+|release", text):
        raise UserError(f"{path} should hold an iteration, not {text[:20]!r}. Write one there.")
    return text


def pointed_folder(pointer: Path, name: str) -> Path:
    if not (folder := pointer.with_name(name)).is_dir():
        raise UserError(f"{pointer} names {folder}, which is missing. Copy or unpack it again.")
    return folder
