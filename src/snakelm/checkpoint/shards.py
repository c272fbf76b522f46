"""Writing a model a file at a time, so that memory does not grow with its size."""

from collections.abc import Iterable, Iterator

from torch import Tensor

SHARD_BYTES = 2 * 10**9


def in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Groups of at most `limit` bytes, or one larger tensor. Each is emptied for the next."""
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > limit:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard
