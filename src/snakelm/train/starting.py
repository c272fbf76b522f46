"""Whether stored weights are those of the model that a run describes. Imports no torch."""

from pathlib import Path

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import ModelConfig, RunConfig
from snakelm.data.tokenizer import AnyTokenizer, load_tokenizer
from snakelm.errors import UserError
from snakelm.models import architecture_of, family_of

_SHAPE = ("family", "layers", "hidden_size", "heads", "ffn_size", "activation", "norm_epsilon")


def complete_model(run: RunConfig, tokenizer: AnyTokenizer) -> ModelConfig:
    """With its vocabulary's size."""
    needed = family_of(run.model).vocab_size_for(tokenizer.vocab_size)
    if (run.model.vocab_size or needed) < needed:
        raise UserError(
            f"model.vocab_size ({run.model.vocab_size}) is below the {needed} that the tokenizer "
            "needs. Leave the key out, or set tokenizer to the one that the model was made for."
        )
    return run.model.model_copy(update={"vocab_size": run.model.vocab_size or needed})


def find_starting_weights(folder: Path, model: ModelConfig, tokenizer: Path) -> FoundModel:
    """`model` fills in what the format does not record, and must agree with the rest."""
    found = find_model(folder, model.model_dump())
    stored = found.read_config()
    keys = [key for key in _SHAPE if getattr(stored, key) != getattr(model, key)]
    keys += ["seq_length"] * (model.seq_length > stored.seq_length)
    both = map(architecture_of, (model, stored))
    keys += ["vocab_size"] * (len({(each.padded_vocab_size, each.marker_ids) for each in both}) > 1)
    if keys:
        differences = (f"model.{k} is {getattr(model, k)}, not {getattr(stored, k)}" for k in keys)
        raise UserError(
            f"the run does not describe the weights in {found.folder}: {'; '.join(differences)}. "
            "Correct the run file, or its tokenizer."
        )
    own = found.load_tokenizer()
    if own and own.vocabulary() != load_tokenizer(tokenizer).vocabulary():
        raise UserError(
            f"{found.folder} has another tokenizer than the run. Set tokenizer to its files."
        )
    return found
