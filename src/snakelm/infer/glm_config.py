"""FasterTransformer's `glm_config.ini`, read as inference settings."""

import configparser
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from snakelm.config import InferenceConfig, ModelConfig
from snakelm.config.section import validate
from snakelm.errors import UserError
from snakelm.infer.id_files import read_lines
from snakelm.models.prompting import Prompting

N = TypeVar("N", int, float)

_INSTANCE, _REQUEST = "ft_instance_hyperparameter", "request"
_GPT2_END_ID = 50256  # which the shipped file has for GLM too


class GlmConfig:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._ini = configparser.ConfigParser(interpolation=None, strict=False)
        # A comment may follow a value with no space between, which configparser does not allow.
        lines = (line.split(";")[0].split("#")[0].strip() for line in read_lines(path))
        try:
            self._ini.read_file(lines, str(path))
        except configparser.Error as error:
            raise UserError(f"{path} is not an INI file. {error.message}") from None
        if _INSTANCE not in self._ini:
            raise UserError(f"{path} has no [{_INSTANCE}]. Give a glm_config.ini.")
        self._model = self._ini.get(_INSTANCE, "model_name", fallback="")

    @property
    def heads(self) -> int | None:
        return self._number(self._model, "head_num", int)

    @property
    def model_folder(self) -> Path | None:
        if not (name := self._ini.get(_INSTANCE, "model_dir", fallback="")):
            return None
        shards = Path(name, f"{self._number(_INSTANCE, 'tensor_para_size', int)}-gpu")
        return shards if shards.is_dir() else Path(name)

    def fill_in(self, settings: InferenceConfig, prompting: Prompting) -> InferenceConfig:
        """`settings`, with this file's values for the keys that were not set."""
        beams = self._number(_INSTANCE, "beam_width", int)
        top_k, top_p = self._number(_INSTANCE, "top_k", int), self._top_p
        half = self._number(_INSTANCE, "is_half", int)
        values: dict[str, Any] = {
            "tensor": self._number(_INSTANCE, "tensor_para_size", int),
            "pipeline": self._number(_INSTANCE, "pipeline_para_size", int),
            "dtype": None if half is None else "fp16" if half else "fp32",
            "batch_size": self._number(_REQUEST, "request_batch_size", int),
            "max_new_tokens": self._number(_REQUEST, "request_output_len", int),
            "beams": beams,
            # Both at 0 ask for beam search, and one beam is a greedy search.
            "greedy": top_k == top_p == 0 and not {"top_k", "top_p"} & settings.model_fields_set,
            "top_k": top_k,
            "top_p": min(top_p, 1.0) if top_p else None,
            "temperature": self._number(_INSTANCE, "temperature", float),
            "repetition_penalty": self._number(_INSTANCE, "repetition_penalty", float),
            "length_penalty": self._number(_INSTANCE, "len_penalty", float),
            "end_id": None if self._has_wrong_end(prompting) else self._end_id,
        }
        stated = {key: value for key, value in values.items() if value is not None}
        return validate(
            InferenceConfig, stated | settings.model_dump(exclude_unset=True), self.path
        )

    def warnings(self, model: ModelConfig, prompting: Prompting) -> Iterator[str]:
        """Where the file is not taken at its word."""
        if self._top_p and self._top_p > 1:
            yield f"{self.path}: top_p {self._top_p} is not a probability, and is read as 1"
        if self._has_wrong_end(prompting):
            ends = " or ".join(map(str, sorted(prompting.end_ids))) or "no id"
            yield f"{self.path}: end_id {self._end_id} is GPT-2's. This model ends at {ends}"
        if self._number(_INSTANCE, "beam_search_diversity_rate", float):
            yield f"{self.path}: beam_search_diversity_rate is not supported, and is read as 0"
        for key, actual in (
            ("head_num", model.heads),
            ("size_per_head", model.head_size),
            ("decoder_layers", model.layers),
            ("vocab_size", model.vocab_size),
        ):
            if (stated := self._number(self._model, key, int)) not in (None, actual):
                yield f"{self.path}: {key} is {stated}, but the checkpoint's {actual} is used"

    @property
    def _top_p(self) -> float | None:
        return self._number(_INSTANCE, "top_p", float)

    @property
    def _end_id(self) -> int | None:
        return self._number(self._model, "end_id", int)

    def _has_wrong_end(self, prompting: Prompting) -> bool:
        if self._end_id != _GPT2_END_ID or _GPT2_END_ID in prompting.end_ids:
            return False
        return bool(prompting.end_ids) or prompting.vocab_size <= _GPT2_END_ID

    def _number(self, section: str, key: str, kind: type[N]) -> N | None:
        if (text := self._ini.get(section, key, fallback=None)) is None:
            return None
        try:
            if math.isfinite(number := kind(text)):
                return number
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{self.path}: [{section}] {key} should be {wanted}, not {text!r}")
