"""How long a pipeline takes, by playing PyTorch's 1F1B schedules through."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

_PLAYED_ROUNDS = 4  # of micro-batches. After those the slowest rank sets the pace


class StageTime(NamedTuple):
    forward: float  # of one micro-batch
    backward: float
    before: float = 0.0  # once, ahead of the first forward pass


class Turn(NamedTuple):
    stage: int
    micro_batch: int
    is_backward: bool


def turns_of(rank: int, ranks: int, stages: int, micro_batches: int) -> list[Turn]:
    """In the order of Schedule1F1B or, where the trainer takes it, ScheduleInterleaved1F1B."""
    own, size = stages // ranks, _round_size(ranks, micro_batches)
    if own == 1 and micro_batches >= ranks:
        size, ahead = micro_batches, ranks - 1 - rank
    else:
        ahead = (own - 1) * size + 2 * (ranks - 1 - rank)

    def turn(count: int, is_backward: bool) -> Turn:
        rounds, place = divmod(count // size, own)
        stage = rank + ranks * (own - 1 - place if is_backward else place)
        return Turn(stage, rounds * size + count % size, is_backward)

    total = own * micro_batches
    ahead = min(ahead, total)
    turns = [turn(count, False) for count in range(ahead)]
    for count in range(total):
        turns += [turn(ahead + count, False)] if ahead + count < total else []
        turns.append(turn(count, True))
    return turns


def _round_size(ranks: int, micro_batches: int) -> int:
    """How many micro-batches pass through one of a rank's stages before it turns to the next."""
    return micro_batches // max(1, micro_batches // ranks)


def finishing_times(
    stages: Sequence[StageTime], ranks: int, micro_batches: int, send_seconds: float
) -> list[float]:
    """When each rank ends its last backward pass. Rank r holds stages r, r + ranks and so on."""
    played = min(micro_batches, _PLAYED_ROUNDS * _round_size(ranks, micro_batches))
    waiting = [deque(turns_of(rank, ranks, len(stages), played)) for rank in range(ranks)]
    clocks, done, last = [0.0] * ranks, dict[Turn, float](), len(stages) - 1
    while any(waiting):
        for rank, turns in enumerate(waiting):
            while turns:
                stage, batch, is_backward = turns[0]
                if stage != (last if is_backward else 0):
                    source = Turn(stage + (1 if is_backward else -1), batch, is_backward)
                    if source not in done:
                        break
                    clocks[rank] = max(clocks[rank], done[source] + send_seconds)
                time = stages[stage]
                clocks[rank] += time.backward if is_backward else time.forward
                clocks[rank] += time.before if not (is_backward or batch) else 0
                done[turns.popleft()] = clocks[rank]
    pace = max(sum(s.forward + s.backward for s in stages[rank::ranks]) for rank in range(ranks))
    return [clock + (micro_batches - played) * pace for clock in clocks]
