"""The bodies of OpenAI's requests, and its form of error. Imports no torch."""

import secrets
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from snakelm.serve import limits

B = TypeVar("B", bound="Body")
_LOWEST_TOP_P = 1e-9
# Parameters that we do not implement, with the values at which they change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "min_p")},
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "logit_bias": [{}],
    "best_of": [1],
    "echo": [False],  # in a chat
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls"),
}


class ApiError(Exception):
    """Its message goes to the client, and never to the log."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients also send an answer back with its empty lists, such as `tool_calls`."""
        if not isinstance(values, dict):
            return values
        known = cls.model_fields
        return {k: v for k, v in values.items() if v is not None and (v != [] or k in known)}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise ValueError("only parts of type text are implemented")
    return "\n".join(part["text"] for part in content)


def _prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (
        isinstance(prompt, list) and prompt and type(prompt[0]) is int
    )
    return [prompt] if is_one else prompt


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding against eavesdroppers, which we never add


_Stop = Annotated[str, Field(min_length=1, max_length=limits.LONGEST_STOP)]
_Top = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]


class Body(_Object):
    is_chat: ClassVar[bool]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=limits.MOST_SAMPLES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_listed)] = Field([], max_length=limits.MOST_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # As in vLLM.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens go with each one's log-probability, if it has one."""
        raise NotImplementedError

    @property
    def echoes(self) -> bool:
        return False

    def chosen(self) -> dict[str, Any]:
        """As keys of `inference`."""
        keys = self.model_dump(include={"top_p", "top_k", "repetition_penalty"}, exclude_none=True)
        keys["seed"] = secrets.randbits(32) if self.seed is None else self.seed % 2**32
        if "top_k" in keys:
            keys["top_k"] = max(keys["top_k"], 0)
        if "top_p" in keys:
            keys["top_p"] = max(keys["top_p"], _LOWEST_TOP_P)
        if self.temperature is not None:
            keys |= {"temperature": self.temperature} if self.temperature else {"greedy": True}
        elif self.n > 1:  # as with `generate --samples`, even if the model's default is greedy
            keys["greedy"] = False
        return keys


class CompletionBody(Body):
    is_chat = False

    prompt: Annotated[
        list[str | Annotated[list[int], Field(min_length=1, fail_fast=True)]],
        Field(min_length=1, max_length=limits.MOST_CHOICES),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: _Top | None = None

    @property
    def top(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]


class ChatBody(Body):
    is_chat = True

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Top = 0

    @model_validator(mode="after")
    def _check(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def parse(kind: type[B], content: bytes) -> B:
    try:
        values = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise ApiError(f"The body is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError("The body must be a JSON object.")
    given = {
        name: value
        for name, value in values.items()
        if name not in _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ())
    }
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = [str(part)[:100] for part in problem["loc"]]
        param = ".".join(place[:1] if place[:1] == ["prompt"] else place)
        if problem["type"] == "extra_forbidden":
            message = f"This server does not implement {param}. Leave it out."
            raise ApiError(message, param, code="unsupported_parameter") from None
        raise ApiError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param) from None
