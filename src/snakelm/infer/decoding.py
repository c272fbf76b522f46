"""The generation loop: one pass over the prompts, then a token at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from snakelm.config import InferenceConfig
from snakelm.errors import UserError
from snakelm.infer.cache import KVCache
from snakelm.infer.loading import LoadedModel
from snakelm.infer.sampling import NO_TOKEN, Sampler


@dataclass(frozen=True)
class Decoded:
    completions: list[list[int]]  # each with its end token, if it came to one
    prefill_seconds: float  # until the first token of each
    decode_seconds: float

    @property
    def tokens_per_second(self) -> float | None:
        tokens = sum(len(completion) - 1 for completion in self.completions)
        return tokens / self.decode_seconds if tokens else None


@torch.inference_mode()
def decode(
    model: LoadedModel,
    prompts: Sequence[Sequence[int]],
    settings: InferenceConfig,
    end_id: int | None,
) -> Decoded:
    """Continue each prompt to `end_id`, to `max_new_tokens` or to the model's last position."""
    started, stage, device = time.perf_counter(), model.stage, model.device
    lengths = [len(prompt) for prompt in prompts]
    capacity = min(max(lengths) + settings.max_new_tokens, model.positions)
    budgets = [min(settings.max_new_tokens, capacity - length) for length in lengths]
    cache = KVCache(lengths, capacity, model.attention, device)
    sample = Sampler(settings, prompts, device)

    padded = [[*prompt, *[0] * (max(lengths) - len(prompt))] for prompt in prompts]
    hidden = stage(torch.tensor(padded, device=device), cache=cache)
    hidden = hidden[list(range(len(prompts))), [length - 1 for length in lengths]]

    completions: list[list[int]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    token_times = []
    while True:
        tokens = sample(stage.logits(hidden))
        if model.tensor_group is not None:  # ranks that chose differently would wait on each other
            dist.broadcast(tokens, group=model.tensor_group, group_src=0)
        chosen = tokens.tolist()
        token_times.append(time.perf_counter())
        if NO_TOKEN in chosen:
            raise UserError(
                "the model's logits are not finite. If it overflows in fp16, generate in bf16 or "
                "fp32. Otherwise its weights have diverged: use an earlier checkpoint."
            )
        for row in unfinished:
            completions[row].append(chosen[row])
        unfinished = [
            row for row in unfinished if chosen[row] != end_id and len(token_times) < budgets[row]
        ]
        if not unfinished:
            return Decoded(completions, token_times[0] - started, token_times[-1] - token_times[0])
        cache.advance()
        hidden = stage(tokens[:, None], cache=cache)[:, 0]
