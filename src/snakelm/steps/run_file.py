"""Reading a run file that leaves `model` and `tokenizer` to its `weights`. Imports no torch.

Steps never do: they read the copy in the run's folder, which has every key written out.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snakelm.checkpoint.manifest import list_checkpoints
from snakelm.config import ModelConfig, RunConfig, RunFolder, parse_run
from snakelm.config.load import read_run
from snakelm.config.model import size_in
from snakelm.config.section import read_yaml, validate
from snakelm.config.site import load_site
from snakelm.core.errors import UserError
from snakelm.data.sources.weights import hub_name, local_weights
from snakelm.data.store import DataStore
from snakelm.steps.decompress_weights import find_described
from snakelm.train.starting import check_describes

_SIZES = ("layers", "hidden_size", "heads")  # a file that has them describes its model itself
_UNRECORDED = ("heads", "seq_length", "max_positions", "vocab_size")  # by some formats
_UNRECORDED_SETTINGS = (
    "activation",
    "norm_epsilon",
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "full_attention_layers",
)


def load_whole_run(
    path: Path,
    overrides: Sequence[str] = (),
    store: DataStore | None = None,
    folder: RunFolder | None = None,
) -> RunConfig:
    """As `load_run`. Unless given, `store` and `folder` are those that the workflow would use."""
    values = read_run(path, overrides)
    weights, own = values.get("weights"), values.get("model") or {}
    is_open = isinstance(own, dict) and not all(key in own for key in _SIZES)
    if not (is_open and weights and isinstance(weights, str)):
        return parse_run(values, path)

    folder = folder or RunFolder(Path("results", path.stem))
    if used := _settings_of_results(values, folder):
        model = validate(ModelConfig, used["model"], folder.config)
        return _merged(values, model, model.seq_length, used["tokenizer"], path)
    store = store or DataStore(load_site().data_folder)
    try:
        assumed = {key: size for key in _UNRECORDED if (size := size_in(own, key, 0))}
        assumed |= {key: own[key] for key in _UNRECORDED_SETTINGS if key in own}
        model = find_described(weights, store, assumed).read_config()
    except UserError as error:
        raise type(error)(f"{path}: {error}") from None
    # Samples of a whole context of 131,072 tokens would fit no device.
    seq_length = min(model.seq_length, ModelConfig.model_fields["seq_length"].default)
    tokenizer = weights if hub_name(weights) else {"weights": weights}
    run = _merged(values, model, seq_length, tokenizer, path)
    check_describes(run.model, model, path, weights, run.trains)
    return run


def _settings_of_results(values: dict[str, Any], folder: RunFolder) -> dict[str, Any] | None:
    """Once the run needs its weights no more. They may then be gone, replaced or out of reach."""
    if values.get("data"):
        is_settled = bool(list_checkpoints(folder.checkpoints)) or folder.trained.exists()
    else:  # such a run exports local weights again when they change
        is_settled = folder.model.exists() and not local_weights(values["weights"])
    used = read_yaml(folder.config) if is_settled and folder.config.exists() else {}
    return used if used.get("weights") == values["weights"] else None


def _merged(
    values: dict[str, Any], stored: ModelConfig, seq_length: int, tokenizer: object, path: Path
) -> RunConfig:
    """The run file's own keys come first."""
    own = values.get("model") or {}
    if own.get("family", stored.family) != stored.family:
        raise UserError(
            f"{path}: model.family is {own['family']}, but {values['weights']} is of family "
            f"{stored.family}. Leave the key out."
        )
    model = stored.model_dump(exclude={"max_positions"}) | {"seq_length": seq_length}
    if size_in(own, "seq_length", seq_length) < stored.context_length:
        model["max_positions"] = stored.context_length
    if "dropout" in own:  # or the stored rate of each site would override it
        model = {key: value for key, value in model.items() if not key.endswith("_dropout")}
    return parse_run({"tokenizer": tokenizer} | values | {"model": model | own}, path)
