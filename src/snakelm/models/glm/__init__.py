"""GLM-130B's family: its sharding table. The modules are in `modules.py`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from snakelm.config import ModelConfig
from snakelm.models.architecture import Architecture, Example, Fused, Weight
from snakelm.models.glm.infilling import infilling_example
from snakelm.models.glm.markers import ICETK_IDS, ICETK_ROWS, Markers, markers_for
from snakelm.models.glm.prompting import BlankFilling

if TYPE_CHECKING:
    from snakelm.data.tokenizer import AnyTokenizer
    from snakelm.kernels.attention import AttentionKind
    from snakelm.models.layers import Stage


class GLMArchitecture(Architecture):
    has_context = True
    export_format = "native"  # transformers has no such model

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.markers = markers_for(self.vocab_size)
        self.marker_ids = (self.markers.eop,)
        if self.vocab_size == ICETK_ROWS:
            self.vocab_size = ICETK_IDS

    @staticmethod
    def vocab_size_for(tokenizer_size: int) -> int:
        return tokenizer_size + (0 if tokenizer_size == ICETK_ROWS else len(Markers._fields))

    def example(self, sample: np.ndarray, seed: Sequence[int]) -> Example:
        random = np.random.default_rng(seed)
        return infilling_example(sample, self.config.seq_length, self.markers, random)

    def prompting(self, tokenizer: "AnyTokenizer | None") -> BlankFilling:
        return BlankFilling(self.vocab_size, tokenizer, self.markers)

    def declare_weights(self) -> dict[str, Weight]:
        config = self.config
        hidden, ffn, std = config.hidden_size, config.ffn_size, config.init_std
        output_std = std / math.sqrt(2 * config.layers)
        qkv, gated = Fused(segments=3, groups=config.heads), Fused(segments=2, groups=ffn)
        gain, bias = Weight((hidden,), mean=1.0), Weight((hidden,))
        block = {
            "attention_norm.weight": gain,
            "attention_norm.bias": bias,
            "attention.qkv.weight": Weight((3 * hidden, hidden), axis=0, fused=qkv, std=std),
            "attention.qkv.bias": Weight((3 * hidden,), axis=0, fused=qkv),
            "attention.out.weight": Weight((hidden, hidden), axis=1, std=output_std),
            "attention.out.bias": bias,
            "mlp_norm.weight": gain,
            "mlp_norm.bias": bias,
            "mlp.up.weight": Weight((2 * ffn, hidden), axis=0, fused=gated, std=std),
            "mlp.up.bias": Weight((2 * ffn,), axis=0, fused=gated),
            "mlp.down.weight": Weight((hidden, ffn), axis=1, std=output_std),
            "mlp.down.bias": bias,
        }
        return {
            "tokens.weight": self.token_embedding(),
            **self.in_each_layer(block),
            "final_norm.weight": gain,
            "final_norm.bias": bias,
        }

    def build(self, layers: range | None = None, attention: "AttentionKind" = "fused") -> "Stage":
        import torch

        from snakelm.kernels.attention import ATTENTION
        from snakelm.models.glm.modules import GLM

        with torch.device("meta"):
            return GLM(self, layers or range(self.config.layers), ATTENTION[attention])
