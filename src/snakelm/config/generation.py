"""What a model from elsewhere says about generating, under transformers' names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from snakelm.core.errors import UserError

# Keys that choose other tokens in ways that we do not implement, and the value that turns each off.
NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("constraints", "force_words_ids", "forced_decoder_ids", "dola_layers")),
    **dict.fromkeys(("token_healing", "watermarking_config", "penalty_alpha")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "force_bos_token_to_be_generated")),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty", "num_return_sequences"), 1),
}
NOT_IMPLEMENTED_FOR_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff")),
    "typical_p": 1,
}
NOT_IMPLEMENTED_FOR_BEAMS: dict[str, Any] = {
    **dict.fromkeys(("diversity_penalty", "renormalize_logits")),
    "num_beam_groups": 1,
}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Ids = Annotated[list[int], BeforeValidator(_listed)]


class GenerationKeys(BaseModel):
    """Those that we implement."""

    model_config = ConfigDict(frozen=True)

    bos_token_id: int | None = None
    eos_token_id: _Ids = []
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: _Ids = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], Field(min_length=1)]] = []
    stop_strings: Annotated[
        list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)
    ] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    max_length: int | None = None
    early_stopping: bool | Literal["never"] = False

    # Defaults for the user's settings, which check them if they are used.
    max_new_tokens: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    repetition_penalty: float | None = None


KNOWN_KEYS = {
    *GenerationKeys.model_fields,
    *NOT_IMPLEMENTED,
    *NOT_IMPLEMENTED_FOR_SAMPLING,
    *NOT_IMPLEMENTED_FOR_BEAMS,
    *("pad_token_id", "remove_invalid_values"),
}


class Generation(BaseModel):
    """All is kept as it came, so that an export has it too."""

    keys: dict[str, Any]  # of generation_config.json, or else of config.json
    config_keys: dict[str, Any] = {}  # of config.json, as its token ids, which may differ
    model_type: str | None = None  # config.json's, since several types may hold one model
    own_tokenizer: bool = False  # whether the model came with one that says all about its prompts
    origin: Path = Field(default=Path(), exclude=True)

    def parsed(self) -> GenerationKeys:
        try:
            return GenerationKeys(**{k: v for k, v in self.keys.items() if v is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.error(str(problem["loc"][0]), problem["msg"]) from None

    def refuse(self, keys: Mapping[str, Any], remedy: str = "") -> None:
        for key, off in keys.items():
            if self.keys.get(key) and self.keys[key] != off:
                raise self.error(key, "snakelm does not implement it", remedy)

    def error(self, key: str, problem: str, remedy: str = "") -> UserError:
        return UserError(
            f"{self.origin}: {key} is {str(self.keys.get(key))[:60]}: {problem}. "
            f"{remedy + ', or change' if remedy else 'Change'} the key in a copy of the model, "
            "which snakelm convert makes."
        )

    def end_ids(self, vocab_size: int) -> list[int]:
        """A model with a small vocabulary often has GPT-2's, which it can never write."""
        return [token for token in self.parsed().eos_token_id if 0 <= token < vocab_size]

    def also_ending_at(self, end_id: int, vocab_size: int) -> "Generation":
        if end_id in (ends := self.end_ids(vocab_size)):
            return self
        if ends:
            return self.model_copy(update={"keys": self.keys | {"eos_token_id": [*ends, end_id]}})
        end = {"eos_token_id": end_id}
        return self.model_copy(
            update={"keys": self.keys | end, "config_keys": self.config_keys | end}
        )
