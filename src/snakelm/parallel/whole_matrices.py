"""Work on whole matrices that are held in shards. Each is worked on by one rank, once."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from snakelm.models import Weight
from snakelm.models.sharding import slices_within
from snakelm.parallel.dealing import Batch, deal
from snakelm.parallel.mesh import Mesh
from snakelm.parallel.model import Shard, held_box


class WholeMatrices:
    """In a round, the holders of a matrix send their shards to its rank, and get the result back.

    Replicas take different matrices, and then tell each other. So a rank holds a few batches at a
    time, however many ranks and matrices there are. Every rank must make one, and call it.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        mesh: Mesh,
        dtype: torch.dtype,
        transform: Callable[[Tensor, Weight], None],  # in place, of [batch, rows, columns]
        of_experts: bool = False,
    ) -> None:
        self._shards, self._mesh, self._dtype, self._transform = shards, mesh, dtype, transform
        dividing = (*mesh.layout.axes_dividing("optimizer_state", of_experts), "tensor")
        copying = [a for a in mesh.layout.axes_dividing("tokens", of_experts) if a not in dividing]
        self._holders, self._replicas = mesh.group_along(dividing), mesh.group_along(copying)
        weights, ranks = (
            [each.weight for each in shards],
            dist.get_process_group_ranks(self._holders),
        )
        self._boxes = {w: [held_box(w, mesh.layout, rank) for rank in ranks] for w in set(weights)}
        self._rounds = [
            [batches[at * len(ranks) :][: len(ranks)] for at in range(self._replicas.size())]
            for batches in deal(weights, len(ranks) * self._replicas.size())
        ]

    def apply(self, take: Callable[[Shard], Tensor], give: Callable[[Shard, Tensor], None]) -> None:
        """`take` is asked for this rank's part of an input.

        `give` gets the same part of each result.
        """
        for by_replica in self._rounds:
            self._run_round(by_replica, take, give)

    def _run_round(
        self,
        by_replica: list[list[Batch]],
        take: Callable[[Shard], Tensor],
        give: Callable[[Shard, Tensor], None],
    ) -> None:
        replica = self._replicas.rank()
        own = self._empty(sum(self._sizes(by_replica[replica])))
        for place, part in self._parts(by_replica[replica], own):
            part.copy_(take(self._shards[place]))
        if by_replica[replica]:
            self._transform_(by_replica[replica], own)
        for source, batches in enumerate(by_replica):
            flat = own if source == replica else self._empty(sum(self._sizes(batches)))
            if batches and len(by_replica) > 1:
                with self._mesh.clock.span("communication"):
                    dist.broadcast(flat, group=self._replicas, group_src=source)
            for place, part in self._parts(batches, flat):
                give(self._shards[place], part)

    def _transform_(self, batches: list[Batch], flat: Tensor) -> None:
        """`flat` has this rank's shards of the batch of each holder in turn."""
        holder, holders = self._holders.rank(), self._holders.size()
        if holders == 1:
            self._transform(flat.view(-1, *batches[0].weight.shape), batches[0].weight)
            return
        # In the last round, some may have no batch of their own.
        weight, members = batches[holder] if holder < len(batches) else (batches[0].weight, [])
        shapes = [(len(members), *map(len, box)) for box in self._boxes[weight]]
        sent = self._sizes(batches) + [0] * (holders - len(batches))
        received = list(map(math.prod, shapes))
        gathered = self._empty(sum(received))
        with self._mesh.clock.span("communication"):
            dist.all_to_all_single(gathered, flat, received, sent, self._holders)
        if members:
            whole = self._empty(len(members), *weight.shape)
            parts = [
                part.view(shape)
                for part, shape in zip(gathered.split(received), shapes, strict=True)
            ]
            places = [
                whole[(slice(None), *slices_within(weight.whole, b))] for b in self._boxes[weight]
            ]
            for part, place in zip(parts, places, strict=True):
                place.copy_(part)
            self._transform(whole, weight)
            for part, place in zip(parts, places, strict=True):
                part.copy_(place)
        with self._mesh.clock.span("communication"):
            dist.all_to_all_single(flat, gathered, sent, received, self._holders)

    def _sizes(self, batches: list[Batch]) -> list[int]:
        """Of this rank's shards of each."""
        return [sum(math.prod(self._shape(at)) for at in batch.members) for batch in batches]

    def _parts(self, batches: list[Batch], flat: Tensor) -> Iterator[tuple[int, Tensor]]:
        start = 0
        for place in (place for batch in batches for place in batch.members):
            if size := math.prod(shape := self._shape(place)):  # there may be more ranks than rows
                yield place, flat[start : start + size].view(shape)
            start += size

    def _shape(self, place: int) -> list[int]:
        return [len(indices) for indices in self._shards[place].box]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._mesh.device)
