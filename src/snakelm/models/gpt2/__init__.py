"""GPT-2: its sharding table. The modules are in `modules.py`."""

import math
from typing import TYPE_CHECKING

from snakelm.models.architecture import Architecture, Fused, Weight

if TYPE_CHECKING:
    from snakelm.kernels.attention import AttentionKind
    from snakelm.models.layers import Stage


class GPT2Architecture(Architecture):
    def declare_weights(self) -> dict[str, Weight]:
        config = self.config
        hidden, ffn, std = config.hidden_size, config.ffn_size, config.init_std
        # Each layer adds to the residual stream twice; this keeps the sum's size level with depth.
        output_std = std / math.sqrt(2 * config.layers)
        qkv = Fused(segments=3, groups=config.heads)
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
            "mlp.up.weight": Weight((ffn, hidden), axis=0, std=std),
            "mlp.up.bias": Weight((ffn,), axis=0),
            "mlp.down.weight": Weight((hidden, ffn), axis=1, std=output_std),
            "mlp.down.bias": bias,
        }
        return {
            "tokens.weight": self.token_embedding(),
            "positions.weight": Weight((config.seq_length, hidden), axis=0, std=std),
            **self.in_each_layer(block),
            "final_norm.weight": gain,
            "final_norm.bias": bias,
        }

    def build(self, layers: range | None = None, attention: "AttentionKind" = "fused") -> "Stage":
        import torch

        from snakelm.kernels.attention import ATTENTION
        from snakelm.models.gpt2.modules import GPT2

        with torch.device("meta"):
            return GPT2(self, layers or range(self.config.layers), ATTENTION[attention])
