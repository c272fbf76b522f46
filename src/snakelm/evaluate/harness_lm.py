"""What the harness sees as the model. Only the host imports this, and only with the extra."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from pydantic import ValidationError

from snakelm.config import InferenceConfig
from snakelm.core.errors import UserError
from snakelm.evaluate.tasks import CHAT_MARK, Answer, Request

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # with transformers' defaults
_KEYS = {
    "max_gen_toks": "max_new_tokens",
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "repetition_penalty": "repetition_penalty",
}


class Relay(LM):
    """Passes each request on as plain data, since the model may be on another machine."""

    tokenizer_name = ""  # it would name the harness's cache of requests, which is a pickle

    def __init__(self, answer: Callable[[list[Request]], Sequence[Answer]]) -> None:
        super().__init__()
        self._answer = answer

    def loglikelihood(self, requests: list[Instance]) -> Sequence[Answer]:
        return self._answer([Request("loglikelihood", _texts(each, 2)) for each in requests])

    def loglikelihood_rolling(self, requests: list[Instance]) -> Sequence[Answer]:
        return self._answer([Request("loglikelihood_rolling", _texts(r, 1)) for r in requests])

    def generate_until(self, requests: list[Instance]) -> Sequence[Answer]:
        return self._answer(
            [Request("generate_until", [*_texts(each, 1), _settings(each)]) for each in requests]
        )

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return CHAT_MARK + json.dumps([chat_history, add_generation_prompt]) + CHAT_MARK


def _texts(request: Instance, count: int) -> list[Any]:
    texts = list(request.args[:count])
    if not all(isinstance(text, str) for text in texts):
        raise UserError(
            f"the task {request.task_name} gives something other than text for example "
            f"{request.doc_id}. Check its doc_to_text and doc_to_target."
        )
    return texts


def _settings(request: Instance) -> dict[str, Any]:
    """Its generation_kwargs, as keys of the `inference` section."""
    given = dict(normalize_gen_kwargs(request.args[1]))
    sampling = {key: given.pop(key, default) for key, default in _SAMPLING.items()}
    settings: dict[str, Any] = {"stop_words": list(filter(None, given.pop("until")))}
    settings |= sampling | {"greedy": False} if given.pop("do_sample") else {"greedy": True}
    start = f"the generation_kwargs of the task {request.task_name}"
    if unknown := sorted(given.keys() - _KEYS.keys()):
        raise UserError(
            f"{start} have {unknown[0]}, which snakelm does not implement. Name a copy of the "
            "task's YAML file without it."
        )
    settings |= {_KEYS[key]: value for key, value in given.items()}
    try:
        InferenceConfig.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{start}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
        ) from None
    return settings
