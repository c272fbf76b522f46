"""Whether stored weights are those of the model that a run describes. Imports no torch."""

from pathlib import Path
from typing import Any

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.checkpoint.manifest import checkpoint_name
from snakelm.config import ModelConfig, RunConfig
from snakelm.config.generation import Generation
from snakelm.config.model import Role
from snakelm.config.section import Section
from snakelm.core.errors import UserError
from snakelm.models import architecture_of, attention_of, family_of
from snakelm.tokenizers.chat import ChatFormat
from snakelm.tokenizers.tokenizer import AnyTokenizer, Tokenizer, load_tokenizer, without_template
from snakelm.train.job import Job

# It shows the usual ways in which two tokenizers with one vocabulary differ.
_TRIAL_TEXT = "The 12345 boats,  and THE river's mill.\nIt's a naïve café (in 中文)? we'll see"
_OWN_TOKENIZER = (
    "Set tokenizer to {file: FOLDER} with that folder, or to the model's hf://OWNER/REPO."
)


def complete_model(run: RunConfig, tokenizer: AnyTokenizer) -> ModelConfig:
    """With its vocabulary's size, and whatever else follows from the tokenizer."""
    return family_of(run.model).complete(run.model, tokenizer)


def find_starting_weights(
    folder: Path, model: ModelConfig, tokenizer: Path, trains: bool = False
) -> FoundModel:
    """`model` fills in what the format does not record, and must agree with the rest."""
    found = find_model(folder, model.model_dump())
    stored = found.read_config()
    check_describes(model, stored, "the run", found.folder, trains)
    own = found.load_tokenizer()
    if own and _text_tokens(own, stored) != _text_tokens(load_tokenizer(tokenizer), stored):
        raise UserError(f"{found.folder} has another tokenizer than the run. {_OWN_TOKENIZER}")
    return found


def check_describes(
    model: ModelConfig, stored: ModelConfig, run: object, weights: object, trains: bool = False
) -> None:
    """`run` and `weights` are what the message calls the two.

    A run that `trains` may extend a context, by keys that it states. A default never does.
    """
    differences, extending = _differences(model, stored), _extending_keys(model, stored)
    is_rotary = attention_of(model).rotary_base is not None
    allowed = extending & model.model_fields_set if trains and is_rotary else set()
    if not (refused := {key: pair for key, pair in differences.items() if key not in allowed}):
        return
    remedy = "Correct its `model` or `tokenizer`, or leave them out."
    if keys := [key for key in refused if key in extending]:
        if not is_rotary:
            remedy += " Only a model with rotary positions can get a longer context."
        elif not trains:
            remedy += " Only a run that trains, with `data`, can extend a context."
        else:
            remedy += f" With its sizes, `model` must also state {' and '.join(keys)}."
    listed = (f"model.{key} is {ours}, not {theirs}" for key, (ours, theirs) in refused.items())
    raise UserError(
        f"{run} does not describe the weights in {weights}: {'; '.join(listed)}. {remedy}"
    )


def extension_notice(model: ModelConfig, stored: ModelConfig) -> str | None:
    """What a run that `check_describes` has accepted changes about its weights' context."""
    if not (differences := _differences(model, stored)):
        return None
    changes = [
        f"model.{key} from {theirs} to {ours}"
        for key, (ours, theirs) in differences.items()
        if key in model.keys_of(Role.POSITIONS)
    ]
    before, after = stored.context_length, model.context_length
    original = (model.model_dump().get("rope_scaling") or {}).get("original_positions") or 0
    caution = ""
    if original > before:
        caution = f" Check original_positions: {original:,} is more than those weights have seen."
    if after == before:
        return (
            f"Within the weights' context of {before:,}, this run changes {' and '.join(changes)}. "
            f"For a longer context, raise model.seq_length or model.max_positions.{caution}"
        )
    how = f"and changes {' and '.join(changes)}" if changes else "with the same rotary settings"
    extends = f"This run extends the weights' context from {before:,} to {after:,} tokens"
    return f"{extends}, {how}.{caution}"


def check_tunable(found: FoundModel, model: ModelConfig, tokenizer: Path) -> None:
    """A tuned model keeps its own tokenizer, so the run's must give the corpus the same ids."""
    rows = found.read_config().vocab_size or 0
    if 0 < rows < (model.vocab_size or 0):  # a row of zeros would outweigh every trained logit
        extra = [
            token for token, at in load_tokenizer(tokenizer).vocabulary().items() if at >= rows
        ]
        raise UserError(
            f"{found.folder} has embeddings for {rows:,} tokens, and the run has "
            f"{model.vocab_size:,}{f', such as {extra[0]}' if extra else ''}. Use a tokenizer "
            "without the others, or add their rows with transformers' resize_token_embeddings."
        )
    own = found.load_tokenizer()
    if own and own.encode(_TRIAL_TEXT) != load_tokenizer(tokenizer).encode(_TRIAL_TEXT):
        raise UserError(
            f"{found.folder} has the run's vocabulary, but its tokenizer normalises or splits "
            f"text in another way. {_OWN_TOKENIZER}"
        )


def companions_of(job: Job, steps_done: int) -> Companions:
    """What the run's checkpoints carry. A tuned model keeps what it came with."""
    tokenizer = load_tokenizer(job.tokenizer)
    companions = _for_documents(job, steps_done, tokenizer)
    if job.run.corpus.chat is None:
        return companions
    # A template writes its tokenizer's tokens, so the two go together.
    chat = ChatFormat.for_training(tokenizer, job.run.corpus.chat)
    assert chat.end_id is not None
    end = tokenizer.end_id if tokenizer.has_end else None
    ends = {"bos_token_id": next(iter(tokenizer.template.before), end), "eos_token_id": end}
    generation = companions.generation or Generation(keys=ends, config_keys=ends)
    vocab_size = job.architecture.vocab_size
    generation = generation.also_ending_at(chat.end_id, vocab_size)
    own = companions.tokenizer  # which has the limit of a context that the run extends
    limit = own.max_length if isinstance(own, Tokenizer) else None
    return Companions(chat.tokenizer.for_context(limit or 0), generation)


def _for_documents(job: Job, steps_done: int, tokenizer: AnyTokenizer) -> Companions:
    if job.run.weights is None:
        return Companions(without_template(tokenizer))
    if steps_done:  # the weights that it started from may be gone
        return find_model(job.folder.checkpoints / checkpoint_name(steps_done)).load_companions()
    found = find_model(job.weights or Path(job.run.weights), job.model.model_dump())
    companions = _tuned(found.load_companions(), tokenizer, job.architecture.vocab_size)
    before, context = found.read_config().context_length, job.model.context_length
    return companions.extended(before, context) if context > before else companions


def _tuned(came_with: Companions, tokenizer: AnyTokenizer, vocab_size: int) -> Companions:
    own, generation = came_with.tokenizer, came_with.generation
    if own is None:
        return came_with.with_tokenizer(tokenizer, vocab_size)
    if not tokenizer.has_end:
        return came_with
    # The model now learns to write the token that the run's documents end in.
    if generation is None:
        return (
            came_with if own.has_end and own.end_id == tokenizer.end_id else Companions(tokenizer)
        )
    return Companions(own, generation.also_ending_at(tokenizer.end_id, vocab_size))


def _differences(model: ModelConfig, stored: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """By key, the run's value and that of the weights."""
    kind = type(model) if model.family == stored.family else ModelConfig
    theirs, context = stored.shape, stored.context_length
    pairs = {k: (v, theirs.get(k, v)) for k, v in model.shape.items() if k in kind.model_fields}
    if model.seq_length > context and not attention_of(model).relative_bias:
        pairs["seq_length"] = model.seq_length, context
    elif model.max_positions:
        pairs["max_positions"] = model.max_positions, context
    ids = {key: getattr(model, key) for key in kind.keys_of(Role.TOKEN_ID)}
    known = [key for key in ids if None not in (ids[key], getattr(stored, key))]
    pairs |= {key: (ids[key], getattr(stored, key)) for key in known}
    differences = {key: (_as_typed(a), _as_typed(b)) for key, (a, b) in pairs.items() if a != b}
    both = map(architecture_of, (model, stored.model_copy(update=ids)))
    if len({(each.padded_vocab_size, each.marker_ids) for each in both}) > 1:
        differences["vocab_size"] = model.vocab_size, stored.vocab_size
    return differences


def _extending_keys(model: ModelConfig, stored: ModelConfig) -> set[str]:
    is_longer = model.context_length > stored.context_length
    return {*model.keys_of(Role.POSITIONS), *(("seq_length", "max_positions") if is_longer else ())}


def _as_typed(value: Any) -> Any:
    """Such that it can be copied into a run file."""
    if not isinstance(value, Section):
        return "null" if value is None else value
    keys = value.model_dump(exclude_defaults=True).items()
    return "{" + ", ".join(f"{key}: {each}" for key, each in keys) + "}"


def _text_tokens(tokenizer: AnyTokenizer, model: ModelConfig) -> dict[str, int]:
    """An export may add the family's markers, and transformers tokens that the model lacks."""
    tokens, is_added = tokenizer.vocabulary().items(), family_of(model).is_added_token
    return {k: v for k, v in tokens if v < (model.vocab_size or 0) and not is_added(k)}
