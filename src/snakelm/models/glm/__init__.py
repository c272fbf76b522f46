"""GLM-130B's family: rotary positions, DeepNorm, GeGLU, and a context that sees both ways."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from snakelm.config import ModelConfig, TokenizerFiles
from snakelm.config.model import gated_ffn_size
from snakelm.models.architecture import Architecture, Example, Ids, Window
from snakelm.models.glm.infilling import infilling_example
from snakelm.models.glm.markers import ICETK_IDS, ICETK_ROWS, Markers, markers_for
from snakelm.models.glm.prompting import BlankFilling
from snakelm.models.parts import AttentionSpec, MLPSpec, NormSpec
from snakelm.models.spec import LayerSpec, ModelSpec

if TYPE_CHECKING:
    from snakelm.tokenizers.tokenizer import AnyTokenizer


class GLMConfig(ModelConfig):
    is_causal = False
    example_prompt = "The Congress of the [MASK] has passed a law."

    family: Literal["glm"] = "glm"
    activation: Literal["gelu_tanh", "gelu"] = "gelu"
    """That of the GeGLU. `gelu` is the exact one."""

    @classmethod
    def with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"ffn_size": gated_ffn_size(given)} | given

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.head_size % 2 or self.seq_length < 8:
            yield (
                f"glm needs an even hidden_size / heads ({self.head_size}), for its rotary "
                f"positions, and a seq_length ({self.seq_length}) of 8 or more"
            )


class GLM(Architecture):
    config_class = GLMConfig
    scored = "each token of a window, as the filling of a [gMASK] after what comes before it"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.markers = markers_for(self.vocab_size)
        self.marker_ids = (self.markers.eop,)
        if self.vocab_size == ICETK_ROWS:
            self.vocab_size = ICETK_IDS

    def declare(self) -> ModelSpec:
        config = self.config
        layer = LayerSpec(
            NormSpec(config),
            AttentionSpec(config, prefix_lm=True, rotary_base=10000.0, fp32_scores=True),
            MLPSpec(config, gated=True),
            deepnorm_alpha=math.sqrt(2 * config.layers),
        )
        return self.decoder_of(layer)

    @staticmethod
    def vocab_size_for(tokenizer_size: int) -> int:
        return tokenizer_size + (0 if tokenizer_size == ICETK_ROWS else len(Markers._fields))

    @staticmethod
    def vocab_size_unread(files: TokenizerFiles) -> int | None:
        return ICETK_ROWS if files.icetk else None

    def example(self, sample: np.ndarray, seed: Sequence[int]) -> Example:
        random = np.random.default_rng(seed)
        return infilling_example(sample, self.config.seq_length, self.markers, random)

    def windows(self, opening: Ids, ids: Ids, length: int) -> Iterator[Window]:
        return super().windows(opening, ids, length - 2)  # gmask and sop

    def prompting(self, tokenizer: "AnyTokenizer | None") -> BlankFilling:
        return BlankFilling(self.vocab_size, tokenizer, self.markers)
