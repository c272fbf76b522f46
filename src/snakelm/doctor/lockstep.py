"""What gloo's collectives cost between kernels, and how long CPU ranks wait for the slowest.

Back to back, a collective finds its threads awake and its bytes in the cache, and no rank is late.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from typing import get_args

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.doctor.kernel_timing import usual
from snakelm.hardware.diagnosis import Collective, Exchange, Lockstep
from snakelm.kernels.matmul import matmul

_SMALL, _LARGE = 1 << 15, 1 << 21  # numbers in a message
_SIZES = (_SMALL, _SMALL, _SMALL, _LARGE)  # a small one's time varies most
_SIDE = 512  # of the matmul between two collectives
_EVICTING = 1 << 24  # numbers that are written before a large message, as a layer's would be
_ROUNDS = 6


def measure_lockstep(group: dist.ProcessGroup | None) -> Lockstep:
    """Every rank of the group must call it."""
    ranks, square = dist.get_world_size(group), torch.randn(_SIDE, _SIDE)
    kinds: tuple[Collective, ...] = get_args(Collective)
    messages = [(kind, count // ranks * ranks) for count, kind in product(_SIZES, kinds)]
    calls = [_call(kind, torch.zeros(count), group) for kind, count in messages]
    activations, marks = torch.zeros(_EVICTING), [time.perf_counter()]
    for call, (_, count) in zip(calls * (1 + _ROUNDS), cycle(messages)):
        matmul(square, square)
        activations[: count * _EVICTING // _LARGE].add_(1)
        marks.append(time.perf_counter())
        call()
        marks.append(time.perf_counter())
    own = torch.tensor(marks, dtype=torch.float64).diff().view(-1, 2)[len(calls) :].contiguous()
    dist.all_gather(everyone := [torch.empty_like(own) for _ in range(ranks)], own, group)
    computing, exchanging = torch.stack(everyone).unbind(-1)  # each [ranks, calls]

    waiting, costs = computing.amax(0) - computing.mean(0), defaultdict(list)
    for message, seconds in zip(cycle(messages), (exchanging.mean(0) - waiting).tolist()):
        costs[message].append(seconds)
    exchanges, (few, many) = {}, (count // ranks * ranks for count in (_SMALL, _LARGE))
    for kind in kinds:
        small, large = usual(costs[kind, few]), usual(costs[kind, many])
        per_byte = max(0.0, large - small) / (4 * (many - few))
        fixed = max(0.0, small - 4 * few * per_byte)
        exchanges[kind] = Exchange(fixed / (ranks - 1), per_byte * ranks / (ranks - 1))
    return Lockstep(exchanges=exchanges, lag=float(waiting.sum() / computing.mean(0).sum()))


def _call(kind: Collective, whole: Tensor, group: dist.ProcessGroup | None) -> Callable[[], object]:
    """In the forms that training takes. Two have new names, and later PyTorch warns of the old."""
    part = whole.chunk(dist.get_world_size(group))[0].clone()
    match kind:
        case "all_reduce":
            return partial(dist.all_reduce, whole, group=group)
        case "all_gather":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return partial(gather, whole, part, group=group)
        case "reduce_scatter":
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return partial(reduce, part, whole, group=group)
        case "all_to_all":
            return partial(dist.all_to_all_single, whole.clone(), whole, group=group)
