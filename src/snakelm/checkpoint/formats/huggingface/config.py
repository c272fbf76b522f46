"""config.json and generation_config.json, to and from a ModelConfig and a Generation."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.formats.huggingface.experts import WITH_EXPERTS
from snakelm.checkpoint.formats.huggingface.family import ABSENT, Family
from snakelm.checkpoint.formats.huggingface.gpt2 import GPT2
from snakelm.checkpoint.formats.huggingface.llama import LLAMAS
from snakelm.checkpoint.formats.huggingface.t5 import T5
from snakelm.config import ModelConfig
from snakelm.config.generation import KNOWN_KEYS, Generation
from snakelm.config.section import validate
from snakelm.core.errors import UserError
from snakelm.tokenizers.tokenizer import has_foreign_tokenizer

FAMILIES: dict[str, Family[Any]] = {
    each.model_type: each for each in (GPT2, *LLAMAS, *WITH_EXPERTS, T5)
}
CONFIG = "config.json"
SAFETENSORS = "model.safetensors"
_GENERATION_CONFIG = "generation_config.json"
_KEPT_KEYS = (
    *(f"{role}_token_id" for role in ("bos", "eos", "pad", "sep", "decoder_start")),
    "task_specific_params",
    "router_aux_loss_coef",  # of transformers' own balancing loss, which the next key turns on
    "output_router_logits",
)
ADAPTER_CONFIG = "adapter_config.json"
# What transformers makes of these in any family. We implement none of it.
_NEVER_IMPLEMENTED = {
    "quantization_config": "quantised weights",
    "pruned_heads": "pruned heads",
    "attention_chunk_size": "a KV cache that drops early tokens",
    "kv_sharing_modes": "layers that share a KV cache",
    "num_kv_shared_layers": "layers that share a KV cache",
    "per_layer_config": "layers with settings of their own",
    "configuration_files": "settings that depend on the version of transformers",
}


def read_config(folder: Path) -> ModelConfig:
    """Refuses any setting under which transformers would compute something else than we do."""
    path = folder / CONFIG
    theirs = read_json(path)

    def require(key: str, value: Any, implemented: Collection[Any]) -> None:
        if list(implemented) == [ABSENT] and value is not ABSENT:
            raise UserError(
                f"{path}: {key} is {json.dumps(value)}, and snakelm implements only models "
                "without that key. Use another model."
            )
        is_in_words = isinstance(implemented, str)
        if is_in_words or value not in list(implemented):
            only = implemented if is_in_words else " or ".join(map(json.dumps, implemented))
            raise UserError(
                f"{path}: {key} is {json.dumps(value)}, and snakelm implements only {only}. "
                "Use another model."
            )

    require("model_type", theirs.get("model_type"), FAMILIES)
    family = FAMILIES[theirs["model_type"]]
    theirs = family.resolve_aliases(theirs)
    _refuse_extensions(theirs, path)
    require("transformers_weights", theirs.get("transformers_weights"), [None, SAFETENSORS])
    ours = {"family": family.family} | family.read_window(theirs, require)
    for key in family.unset:
        require(key, theirs.get(key) or False, [False])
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


def type_for(config: ModelConfig, generation: Generation | None = None) -> Family[Any] | None:
    """The type that the model came as, or else the first that can hold it."""
    able = [f for f in FAMILIES.values() if f.is_for(config) and f.can_hold(config)]
    came_as = [f for f in able if generation and f.model_type == generation.model_type]
    return next(iter(came_as or [f for f in able if f.loads_everywhere(config)] or able), None)


def _refuse_extensions(theirs: dict[str, Any], path: Path) -> None:
    for key, meaning in _NEVER_IMPLEMENTED.items():
        if theirs.get(key):
            raise UserError(
                f"{path}: {key} is set, and snakelm does not implement {meaning}. "
                "Use another model."
            )
    classes = theirs.get("auto_map")
    if isinstance(classes, dict) and any(
        k.startswith(("AutoConfig", "AutoModel")) for k in classes
    ):
        raise UserError(
            f"{path}: auto_map names the model's own code, which snakelm does not run. Remove the "
            f"key if that code computes what transformers' {theirs['model_type']} does."
        )
    if (adapter := path.with_name(ADAPTER_CONFIG)).exists():
        raise UserError(
            f"{adapter} describes an adapter, which snakelm does not apply. Merge it into the "
            "weights with PEFT's merge_and_unload, and save the model in a new folder."
        )


def read_generation(folder: Path) -> Generation:
    """As in transformers, config.json has a say only if there is no generation_config.json."""
    theirs = read_json(folder / CONFIG)
    if (origin := folder / _GENERATION_CONFIG).is_file():
        keys = read_json(origin)
    else:
        origin = folder / CONFIG
        keys = {k: v for k, v in theirs.items() if k in KNOWN_KEYS and v is not None}
    return Generation(
        keys=keys,
        model_type=theirs.get("model_type"),
        config_keys={key: theirs[key] for key in _KEPT_KEYS if key in theirs},
        own_tokenizer=has_foreign_tokenizer(folder),
        origin=origin,
    )


def write_config(
    folder: Path, family: Family[Any], config: ModelConfig, dtype: str, companions: Companions
) -> None:
    ours = config.model_dump()
    ours["seq_length"] = config.context_length
    ours |= {key: config.dropout for key in ours if key.endswith("_dropout") and ours[key] is None}
    theirs = {"model_type": family.model_type, "architectures": [family.class_name]}
    theirs |= {"dtype": dtype, "torch_dtype": dtype}  # the second is version 4's name
    for field, setting in family.settings.items():
        spellings = (key for key, value in (setting.meanings or {}).items() if value == ours[field])
        theirs[setting.key] = next(spellings, ours[field])
    tokenizer, generation = companions.tokenizer, companions.generation
    keys = family.token_ids(config, tokenizer.end_id if tokenizer and tokenizer.has_end else None)
    described = {key: token for key, token in keys.items() if key != "pad_token_id"}
    if generation:
        keys, described = generation.keys, generation.config_keys
    write_json(folder / CONFIG, theirs | family.fixed | family.write_settings(config) | described)
    write_json(folder / _GENERATION_CONFIG, keys)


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
