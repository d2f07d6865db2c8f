"""The collectives that sum one bucket over the ranks, and the window that bounds how many are under way.

| stage | route of a bucket |
|---|---|
| 0 | all-reduce; if hierarchical: as at stage 1, then all-gather along `shard` |
| 1 | reduce-scatter along `shard`, all-reduce along `replica`; one all-reduce if there are replicas and no hierarchy |
| 2 | reduce-scatter along `shard` for each micro-batch; all-reduce along `replica` once for each update |
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Pending
from gacc.launcher.distributed.mesh import DATA, Mesh

Transfers = Iterator[Pending]
"""Starts a transfer each time it is advanced. The last one must have been waited for by then."""


class Routes:
    def __init__(self, mesh: Mesh, stage: int, hierarchical: bool, communicators: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._gathers = stage == 0
        one_copy = mesh.size("replica") == 1
        two_level = hierarchical or stage == 2 or (stage == 1 and one_copy)
        self._whole = [] if two_level else [mesh.group(*DATA, communicator=i) for i in range(communicators)]
        self._levels = (
            [(mesh.group("shard", communicator=i), mesh.group("replica", communicator=i)) for i in range(communicators)]
            if two_level
            else []
        )

    def reduce(self, index: int, flat: Tensor) -> Transfers:
        """Sums a bucket in place, at stages 0 and 1. The sum lands in the part of `flat` that this rank updates."""
        wire = flat.to(self._dtype)
        if self._whole:
            yield self._whole[index % len(self._whole)].all_reduce(wire)
            flat.copy_(wire)
            return
        shard, replica = self._levels[index % len(self._levels)]
        yield shard.reduce_scatter(wire)
        if replica.size > 1:
            yield replica.all_reduce(shard.part(wire))
        if self._gathers:
            yield shard.all_gather(wire)
            flat.copy_(wire)
        elif wire is not flat:
            shard.part(flat).copy_(shard.part(wire))

    def reduce_into(self, index: int, flat: Tensor, owned: Tensor, first: bool) -> Transfers:
        """Adds the shard group's sum of a bucket to this rank's own slice, at stage 2."""
        shard, _ = self._levels[index % len(self._levels)]
        wire = flat.to(self._dtype)
        yield shard.reduce_scatter(wire)
        (owned.copy_ if first else owned.add_)(shard.part(wire))

    def reduce_replicas(self, index: int, owned: Tensor) -> Transfers:
        _, replica = self._levels[index % len(self._levels)]
        if replica.size > 1:
            wire = owned.to(self._dtype)
            yield replica.all_reduce(wire)
            owned.copy_(wire)


class Window:
    """The reductions under way. An old one moves on when a new one needs its place, never by timing,
    so every rank issues the same collectives in the same order, and buffers in flight are bounded."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._active: deque[tuple[Transfers, Pending]] = deque()

    def add(self, transfers: Transfers) -> None:
        self._advance(transfers)
        self._shrink(self._depth)

    def make_room(self) -> None:
        """Ends the reduction that the next would displace, so that their scratch memory never exists at once."""
        self._shrink(max(self._depth - 1, 0))

    def drain(self) -> None:
        self._shrink(0)

    def _advance(self, transfers: Transfers) -> None:
        if (pending := next(transfers, None)) is not None:
            self._active.append((transfers, pending))

    def _shrink(self, size: int) -> None:
        while len(self._active) > size:
            transfers, pending = self._active.popleft()
            pending.wait()
            self._advance(transfers)
