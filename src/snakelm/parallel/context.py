"""Context parallelism, as in DeepSpeed Ulysses.

A rank has a run of each sample's tokens. For attention it trades them for all the tokens of some
heads, so any kernel and any mask serve as they are.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.core.errors import UserError
from snakelm.kernels.attention import Attention
from snakelm.kernels.mask import CAUSAL, AttentionMask
from snakelm.kernels.private import uncompiled
from snakelm.models.architecture import Example
from snakelm.models.decoder import Decoder, SelfAttention
from snakelm.models.layers import Dropout, Stage
from snakelm.parallel.all_to_all import AllToAll
from snakelm.parallel.clock import StepClock


def own_tokens(examples: Example, rank: int, ranks: int) -> Example:
    """What describes the attention mask stays whole."""
    if ranks == 1:
        return examples
    shape = examples["tokens"].shape
    examples = {"positions": np.broadcast_to(np.arange(shape[1]), shape)} | examples
    keys = ("tokens", "labels", "positions")
    return examples | {key: np.split(examples[key], ranks, 1)[rank].copy() for key in keys}


def apply_context_parallel(
    stage: Stage, tensor_ranks: int, group: dist.ProcessGroup, clock: StepClock
) -> None:
    """After tensor parallelism, whose share of the heads it divides further."""
    if not isinstance(stage, Decoder):
        raise UserError("parallel.context needs the shared decoder, and this family has its own")
    for module in stage.modules():
        if isinstance(module, Dropout):
            module.place += f" of part {group.rank()}"
        elif isinstance(module, SelfAttention):
            copies = module.group_size // module.spec.local_group_size(tensor_ranks * group.size())
            module.attend = _OverHeads(module.attend, AllToAll.even(group, clock), copies)


@dataclass(frozen=True)
class _OverHeads:
    attend: Attention
    exchange: AllToAll
    kv_copies: int  # ranks that part a group of query heads each need its KV head

    @uncompiled
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: float = 0.0,
        mask: AttentionMask = CAUSAL,
        headroom: int = 1,
        upcast: bool = False,
    ) -> Tensor:
        ranks = self.exchange.group.size()
        if self.kv_copies > 1:
            key, value = (each.repeat_interleave(self.kv_copies, 1) for each in (key, value))
        # [ranks, length, batch, heads, head size]: what arrives is then in the tokens' order.
        parts = [x.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4) for x in (query, key, value)]
        whole = self.exchange(torch.cat(parts, 3)).flatten(0, 1)
        inputs = whole.split([part.size(3) for part in parts], 2)
        query, key, value = (each.permute(1, 2, 0, 3) for each in inputs)
        heads = self.attend(query, key, value, dropout, mask, headroom, upcast)
        back = self.exchange(heads.permute(2, 0, 1, 3).unflatten(0, (ranks, -1)))
        return back.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)
