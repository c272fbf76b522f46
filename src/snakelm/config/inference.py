"""The `inference` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from snakelm.config.limits import Batch, Beams, Ranks, Tokens
from snakelm.config.section import Section, Seed

Word = Annotated[str, Field(min_length=1)]

_FILE_KEYS = ("prompts_file", "start_ids", "glm_config", "stop_words_csv", "bad_words_csv")


class InferenceConfig(Section):
    tensor: Ranks = 1
    """Tensor-parallel ranks. It must divide the heads and the MLP's width."""
    pipeline: Ranks = 1
    """Pipeline stages. They take turns, which saves memory but no time."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, and on an accelerator the 16-bit type of `config/devices.yaml`."""
    quantize: Literal["int8", "int4"] | None = None
    """Hold the layers' linear weights as integers, and the output layer in 8 bits.
    A quantised checkpoint stays quantised."""
    graph: bool = True
    """Replay each decoding step as a CUDA graph, or its CPU counterpart, where that works."""
    speculate: bool = False
    """Speculative decoding, with drafts from the text's own n-grams. The tokens are the same, and
    come faster where they repeat the prompt. It serves up to 4 prompts at a time, without beams."""

    prompts: Annotated[list[str], Field(min_length=1)] = ["The"]
    """Texts to continue, fill in or answer. An empty one starts a new text."""
    prompts_file: str | None = None
    """Instead: a file with a prompt on each line, or a spreadsheet's column of them."""
    start_ids: str | None = None
    """Instead: a `start_ids.csv`, with a prompt on each line as token ids."""
    glm_config: str | None = None
    """FasterTransformer's `glm_config.ini`, which fills in the keys that are not set."""
    chat: bool = False
    """Give each prompt as a user's message, through the model's chat template. A run with
    `data.chat` does so unless this is set."""
    system: str | None = None
    """With `chat`, a system message that comes first."""
    samples: Batch = 1
    """Independent samples of each prompt. The first is the same for any number."""
    batch_size: Batch = 16
    """Prompts, or samples of them, at a time."""

    max_new_tokens: Tokens = 32
    """The most tokens for each prompt, or for each blank where a prompt has several."""
    greedy: bool = False
    """Take the likeliest token, and ignore the next four keys."""
    temperature: PositiveFloat = 1.0
    """Divides the logits."""
    top_k: NonNegativeInt = 0
    """Sample from this many likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Of those, sample from the fewest whose probabilities reach this (nucleus sampling)."""
    seed: Seed = 1234
    """Of the sampling."""
    beams: Beams = 1
    """Above 1, beam search takes the place of the five keys above, and gives its best sequence."""
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    """A finished beam scores its log-probability / (new tokens)^`length_penalty`."""
    repetition_penalty: PositiveFloat = 1.0
    """Divides the score of each token seen so far, prompt included, or multiplies a negative
    one."""

    end_id: NonNegativeInt | None = None
    """Stop at this token id, besides the model's own end tokens."""
    stop_words: list[Word] = []
    """Stop at the token that completes one of these texts, and keep it."""
    bad_words: list[Word] = []
    """Rule out each word's usual ids, with and without a space before it. Other spellings and
    capitals remain."""
    stop_words_csv: str | None = None
    """FasterTransformer's `stop_words.csv`: stop words as token ids."""
    bad_words_csv: str | None = None
    """FasterTransformer's `bad_words.csv`: bad words as token ids."""

    @model_validator(mode="after")
    def _check_one_origin(self) -> "InferenceConfig":
        has_prompts = self.prompts != InferenceConfig.model_fields["prompts"].default
        if has_prompts + (self.prompts_file is not None) + (self.start_ids is not None) > 1:
            raise ValueError("give only one of prompts, prompts_file and start_ids")
        return self

    @model_validator(mode="after")
    def _check_choices(self) -> "InferenceConfig":
        if self.system is not None and not self.chat:
            raise ValueError("system is a message of a chat, so it needs chat")
        if self.system is not None and self.start_ids:
            raise ValueError("start_ids are whole prompts, so they take no system message")
        if self.speculate and self.beams > 1:
            raise ValueError("beam search cannot speculate. Leave one of the two out")
        if self.samples > 1 and (self.greedy or self.beams > 1):
            search = "greedy" if self.greedy else "beams"
            raise ValueError(
                f"with {search}, all samples would be the same. Leave one of the two out"
            )
        return self

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    def as_chosen(self) -> "InferenceConfig":
        """The keys that a run sets. Its defaults yield to a glm_config.ini, and to the model's own.

        The job's size and the GEMM profile follow from the layout and the dtype, so these do not.
        Nor does the length yield to a model's own, which is not known when the job is sized.
        """
        fixed = self.model_dump(include={"tensor", "pipeline", "dtype"})
        if self.glm_config is None:
            fixed["max_new_tokens"] = self.max_new_tokens
        return InferenceConfig(**self.model_dump(exclude_unset=True) | fixed)

    def files(self) -> dict[str, str]:
        """The paths that these settings name, by key."""
        return {key: path for key in _FILE_KEYS if (path := getattr(self, key)) is not None}
