"""From a request to the engine's jobs, if it is within the model's and the server's limits."""

from collections.abc import Iterator
from pathlib import PurePath

from snakelm.core.errors import UserError
from snakelm.infer.prompts import check_ids
from snakelm.serve import limits
from snakelm.serve.requests import ApiError, Body, ChatBody, CompletionBody
from snakelm.serve.served import Served
from snakelm.serve.worker import Job
from snakelm.tokenizers.chat import Message
from snakelm.tokenizers.chat_template import TemplateProblem

_COMPLETION_TOKENS = 16  # OpenAI's default


def jobs_of(body: Body, served: Served, cache_tokens: int, numbers: Iterator[int]) -> list[Job]:
    """Each prompt's `n` in a row."""
    check_name(body.model, served)
    scores_prompt = body.echoes and body.top is not None
    if scores_prompt and not served.config.is_causal:
        raise ApiError("Only a causal decoder has log-probabilities of its prompt.", "echo")
    try:
        settings = served.search_settings(body.chosen())
    except UserError:
        message = "The model's own settings for sampling are not implemented. Give temperature 0."
        raise ApiError(message, "temperature") from None
    top = body.top and min(body.top, served.processors(False).prompting.vocab_size)
    options = body.is_chat, body.ignore_eos, top, scores_prompt
    return [
        Job(next(numbers), prompt, max_tokens, settings, sample, *options)
        for prompt in _prompts(body, served)
        for max_tokens in [_max_tokens(body, prompt, served, cache_tokens)]
        for sample in range(body.n)
    ]


def check_name(name: str | None, served: Served) -> None:
    if name not in (None, served.name, PurePath(served.name).name):
        message = f"This server has only the model {served.name}."
        raise ApiError(message, "model", 404, "model_not_found")


def _prompts(body: Body, served: Served) -> Iterator[list[int]]:
    if isinstance(body, ChatBody):
        yield _conversation(body, served)
        return
    assert isinstance(body, CompletionBody)
    if len(body.prompt) * body.n > limits.MOST_CHOICES:
        raise ApiError(f"The prompts times n may be {limits.MOST_CHOICES} at most.", "n")
    prompting = served.processors(False).prompting
    for prompt in body.prompt:
        if isinstance(prompt, str) and prompting.tokenizer is None:
            raise ApiError("This model has no tokenizer. Give token ids.", "prompt")
        ids = prompting.encode(prompt) if isinstance(prompt, str) else prompt
        try:
            check_ids(ids, prompting.vocab_size, "The prompt")
            prepared = prompting.prepare(ids)
        except UserError as error:
            raise ApiError(str(error), "prompt") from None
        except ValueError as error:
            raise ApiError(f"The prompt {error}", "prompt") from None
        yield prepared


def _conversation(body: ChatBody, served: Served) -> list[int]:
    if served.why_no_chat:
        raise ApiError(served.why_no_chat, "messages")
    messages = [Message(m.role.replace("developer", "system"), m.content) for m in body.messages]
    try:
        return served.chatting.chat.prompt(messages)
    except TemplateProblem as problem:
        raise ApiError(f"The model's chat template {problem}.", "messages") from None
    except UserError as error:  # its tokenizer is checked at the first use
        raise ApiError(str(error), "messages") from None


def _max_tokens(body: Body, prompt: list[int], served: Served, cache_tokens: int) -> int:
    """What is asked for, or else as much of the default as there is room for."""
    most, context = served.settings.max_new_tokens, served.config.context_length
    if (body.max_tokens or 0) > most:
        raise ApiError(f"This server writes {most:,} tokens at most.", "max_tokens")
    # An encoder has positions of its own, and its decoder a start token.
    has_encoder, param = served.config.has_encoder, "messages" if body.is_chat else "prompt"
    in_context = (most if len(prompt) <= context else -1) if has_encoder else context - len(prompt)
    room = min(in_context, cache_tokens - len(prompt))
    if not prompt:
        raise ApiError("The prompt is empty, and this model has no token to begin with.", param)
    if room < (1 if body.max_tokens is None else body.max_tokens):
        limit = "model's context" if room == in_context else "server's KV cache"
        raise ApiError(
            f"The {limit} holds {context if room == in_context else cache_tokens:,} tokens. The "
            f"prompt has {len(prompt):,}, and max_tokens is {body.max_tokens or 'unset'}.",
            param,
            code="context_length_exceeded",
        )
    if body.max_tokens is not None:
        return body.max_tokens
    return min(most, room) if body.is_chat else min(most, room, _COMPLETION_TOKENS)
