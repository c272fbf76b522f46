"""GPT-2: its sharding table and FLOP count. The modules are in `modules.py`."""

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
            "tokens.weight": Weight(
                (self.padded_vocab_size, hidden),
                axis=0,
                tied=True,
                std=std,
                real_rows=self.vocab_size,
            ),
            "positions.weight": Weight((config.seq_length, hidden), axis=0, std=std),
            **{
                f"blocks.{layer}.{name}": weight
                for layer in range(config.layers)
                for name, weight in block.items()
            },
            "final_norm.weight": gain,
            "final_norm.bias": bias,
        }

    def layer_flops(self) -> list[int]:
        length, hidden, ffn = self.config.seq_length, self.config.hidden_size, self.config.ffn_size
        linear = 2 * length * hidden * (4 * hidden + 2 * ffn)
        attention = 4 * length**2 * hidden  # the full square, masked half included
        return [linear + attention] * self.config.layers

    def head_flops(self) -> int:
        return 2 * self.config.seq_length * self.config.hidden_size * self.padded_vocab_size

    def build(self, layers: range | None = None, attention: "AttentionKind" = "fused") -> "Stage":
        import torch

        from snakelm.kernels.attention import ATTENTION
        from snakelm.models.gpt2.modules import GPT2

        with torch.device("meta"):
            return GPT2(self, layers or range(self.config.layers), ATTENTION[attention])
