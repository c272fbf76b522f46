"""Everything that a generation needs, read and checked before any rank starts. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from snakelm.checkpoint.companions import Companions
from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import InferenceConfig, ModelConfig
from snakelm.config.generation import (
    NOT_IMPLEMENTED,
    NOT_IMPLEMENTED_FOR_BEAMS,
    NOT_IMPLEMENTED_FOR_SAMPLING,
    Generation,
)
from snakelm.core.errors import UserError
from snakelm.infer.chat import Chatting
from snakelm.infer.glm_config import GlmConfig
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.prompts import Prompt, check_ids, check_prompts, gather_prompts
from snakelm.models import architecture_of
from snakelm.models.prompting import Prompting
from snakelm.tokenizers.chat import ChatFormat
from snakelm.tokenizers.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_k", "top_p")
_SAME_NAMES = ("max_new_tokens", "repetition_penalty")
_ANSWER_TOKENS = 512  # the most in a chat, unless the user or the model says otherwise


@dataclass(frozen=True)
class Request:
    found: FoundModel
    settings: InferenceConfig  # with a glm_config.ini's values filled in, and then the model's
    prompts: list[Prompt]  # each as often as it is to be sampled
    processors: LogitsProcessors
    warnings: list[str]


def make_request(
    model: str | Path | None,
    settings: InferenceConfig,
    start_ids: Sequence[Sequence[int]] | None = None,
    tokenizer: Path | None = None,
    heads: int | None = None,
) -> Request:
    ini = GlmConfig(Path(settings.glm_config)) if settings.glm_config else None
    if (model := model or (ini.model_folder if ini else None)) is None:
        raise UserError("name a model, or a glm_config.ini that has a model_dir")
    found = find_model(model, assumed={"heads": heads or (ini.heads if ini else None)})
    config = found.read_config()
    companions = found.load_companions(tokenizer)
    prompting, generation = prompting_of(config, companions), companions.generation
    if settings.chat:
        prompting = chatting_of(found, config, companions, settings.system)
    warnings: list[str] = []
    if ini:
        settings = ini.fill_in(settings, prompting)
        warnings += ini.warnings(config, prompting)
    if generation:
        settings = with_model_defaults(settings, generation)
    check_layout(found, config, settings, heads)
    if settings.end_id is not None:
        check_ids([settings.end_id], prompting.vocab_size, "end_id")
        prompting.end_ids.add(settings.end_id)
    prompts = gather_prompts(settings, prompting, start_ids)
    processors, new_tokens = (
        LogitsProcessors.of(settings, prompting, generation),
        settings.max_new_tokens,
    )
    if generation and prompts and processors.max_length is not None:
        room = _room_for(prompts, processors, generation)
        settings, new_tokens = settings.model_copy(update={"max_new_tokens": max(room)}), min(room)
    elif settings.chat and "max_new_tokens" not in settings.model_fields_set:
        settings = settings.model_copy(update={"max_new_tokens": _ANSWER_TOKENS})
    warnings += check_prompts(prompts, architecture_of(config), new_tokens)
    prompts = [prompt for prompt in prompts for _ in range(settings.samples)]
    return Request(found, settings, prompts, processors, warnings)


def prompting_of(config: ModelConfig, companions: Companions) -> Prompting:
    prompting = architecture_of(config).prompting(companions.tokenizer)
    if companions.generation:
        prompting.follow(companions.generation)
    return prompting


def chatting_of(
    found: FoundModel, config: ModelConfig, companions: Companions, system: str | None
) -> Chatting:
    tokenizer = companions.tokenizer
    if config.has_encoder or not (isinstance(tokenizer, Tokenizer) and tokenizer.chat_template):
        raise UserError(
            f"{found.folder} is no decoder with a chat template. Leave --chat (inference.chat) "
            "out, or tune a decoder on conversations, with data.chat."
        )
    chat = ChatFormat(tokenizer, f"the chat template of {found.folder}")
    chatting = Chatting(architecture_of(config).vocab_size, chat, system)
    if companions.generation:
        chatting.follow(companions.generation)
    return chatting


def _room_for(
    prompts: Sequence[Prompt], processors: LogitsProcessors, generation: Generation
) -> list[int]:
    """How many new tokens the model's max_length allows after each."""
    assert processors.max_length is not None
    room = [
        processors.max_length - len(processors.prompting.prefix(prompt.ids).ids)
        for prompt in prompts
    ]
    if min(room) < 1:
        problem = f"prompt {room.index(min(room)) + 1} fills it"
        raise generation.error("max_length", problem, "Give --max-new-tokens")
    return room


def check_layout(
    found: FoundModel, config: ModelConfig, settings: InferenceConfig, heads: int | None
) -> None:
    if heads not in (None, config.heads):
        raise UserError(f"{found.folder} records {config.heads} heads. Leave --heads {heads} out.")
    if problem := config.tensor_parallel_problem(settings.tensor, "--tp"):
        raise UserError(problem)
    if settings.pipeline > config.depth:
        raise UserError(
            f"the model's {config.depth} layers cannot fill {settings.pipeline} pipeline stages. "
            "Lower --pp."
        )


def with_model_defaults(settings: InferenceConfig, generation: Generation) -> InferenceConfig:
    """Where the user has not chosen, the model's own settings do.

    Refuses a key that we do not implement, if it bears on the search that is chosen.
    """
    keys, chosen = generation.parsed(), settings.model_dump(exclude_unset=True)
    wants_samples = chosen.keys() & {"greedy", *_SAMPLING} or settings.samples > 1
    names_search = wants_samples or "beams" in chosen
    beams = settings.beams if names_search else keys.num_beams or 1
    greedy = settings.greedy if wants_samples else keys.do_sample is False

    generation.refuse(NOT_IMPLEMENTED)
    used = list(_SAME_NAMES)
    if beams > 1:
        generation.refuse(NOT_IMPLEMENTED_FOR_BEAMS, "Give --greedy")
        if not names_search:
            generation.refuse({"do_sample": False}, "Give --beams, which does not sample")
        used.append("length_penalty")
    elif not greedy:
        generation.refuse(NOT_IMPLEMENTED_FOR_SAMPLING, "Give --greedy or --beams")
        used += _SAMPLING

    stated: dict[str, Any] = keys.model_dump(include=set(used), exclude_none=True)
    stated |= {"beams": beams, "greedy": greedy}
    try:
        return InferenceConfig(**stated | chosen)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        flag = f"Give --{key.replace('_', '-')}"
        raise generation.error(
            "num_beams" if key == "beams" else key, problem["msg"], flag
        ) from None
