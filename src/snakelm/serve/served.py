"""What is to be served, read and checked before any rank starts. Imports no torch."""

import os
import re
import secrets
from copy import copy
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snakelm.checkpoint.detect import FoundModel, find_model
from snakelm.config import InferenceConfig, ModelConfig
from snakelm.config.generation import Generation
from snakelm.core.errors import UserError
from snakelm.infer.chat import Chatting
from snakelm.infer.processors import LogitsProcessors
from snakelm.infer.request import chatting_of, check_layout, prompting_of, with_model_defaults
from snakelm.models.prompting import Prompting

KEY_VARIABLE = "SNAKELM_API_KEY"
READY = "Serving"  # begins the line that says so
CPU_CACHE_TOKENS = 32768  # or a model's whole context, if that is more
_EXTRA = ("starlette", "uvicorn", "prometheus_client")


@dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 8000
    key: str | None = field(default=None, repr=False)
    name: str | None = None
    queue: int = 256
    kv_cache_tokens: int | None = None
    device: str = "auto"
    tokenizer: Path | None = None
    heads: int | None = None
    gemm_profile: Path | None = None


class Served:
    """`settings.max_new_tokens` is the most that a request may ask for."""

    def __init__(self, model: str, settings: InferenceConfig, options: Options) -> None:
        self.found: FoundModel = find_model(model, assumed={"heads": options.heads})
        self.config: ModelConfig = self.found.read_config()
        check_layout(self.found, self.config, settings, options.heads)
        self.settings, self.options, self.name = settings, options, options.name or model
        companions = self.found.load_companions(options.tokenizer)
        self._generation: Generation | None = companions.generation
        promptings: dict[bool, Prompting] = {False: prompting_of(self.config, companions)}
        self.why_no_chat = ""
        try:
            promptings[True] = chatting_of(self.found, self.config, companions, None)
        except UserError:
            self.why_no_chat = "This model has no chat template that works. Use /v1/completions."
        self._processors = {
            (is_chat, endless): LogitsProcessors.of(
                settings, _endless(prompting) if endless else prompting, self._generation
            )
            for is_chat, prompting in promptings.items()
            for endless in (False, True)
        }
        self.search_settings({"greedy": True})  # the model may have a key that we do not implement

    def processors(self, is_chat: bool, ignores_end: bool = False) -> LogitsProcessors:
        return self._processors[is_chat, ignores_end]

    @property
    def chatting(self) -> Chatting:
        prompting = self.processors(True).prompting
        assert isinstance(prompting, Chatting)
        return prompting

    def search_settings(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """A request's keys of `inference`, and where it has none, the model's own."""
        settings = InferenceConfig(beams=1, **chosen)
        if self._generation:
            settings = with_model_defaults(settings, self._generation)
        keys = {"greedy", "temperature", "top_k", "top_p", "seed", "repetition_penalty"}
        return settings.model_dump(include=keys)


def _endless(prompting: Prompting) -> Prompting:
    endless = copy(prompting)
    endless.end_ids = set()
    return endless


def check_extra() -> None:
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise UserError(
            f"serving needs {', '.join(missing)}. In snakelm's source folder, run "
            "`pip install '.[serve]'`."
        )


def api_key() -> tuple[str, bool]:
    """The user's, or else a new one; and whether it is new."""
    if not (key := os.environ.get(KEY_VARIABLE)):
        return f"sk-{secrets.token_hex(24)}", True
    if not re.fullmatch("[!-~]+", key):
        raise UserError(f"{KEY_VARIABLE} must be ASCII without spaces. Unset it to get a new key.")
    return key, False
