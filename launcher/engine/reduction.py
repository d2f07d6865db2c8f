"""Summing buckets over ranks.

| stage | route of a bucket |
|---|---|
| 0 | all-reduce; if hierarchical: reduce-scatter inside, all-reduce across, all-gather inside |
| 1 | reduce-scatter inside, all-reduce across; an all-reduce if there are copies and no hierarchy |
| 2 | reduce-scatter inside for each micro-batch; all-reduce across once for each update |
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from gacc.launcher.cluster.collectives import Pending
from gacc.launcher.cluster.mesh import Mesh

Transfers = Iterator[Pending]
"""Starts a transfer each time it is advanced. The last one must have been waited for by then."""


class Routes:
    def __init__(self, mesh: Mesh, stage: int, hierarchical: bool, lanes: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._gathers = stage == 0
        one_copy = mesh.group_size == mesh.data().size
        two_level = hierarchical or stage == 2 or (stage == 1 and one_copy)
        self._whole = [] if two_level else [mesh.data(lane) for lane in range(lanes)]
        self._levels = [(mesh.inside(lane), mesh.across(lane)) for lane in range(lanes)] if two_level else []

    def reduce(self, index: int, flat: Tensor) -> Transfers:
        """Stages 0 and 1: the sum lands in place, in the part of `flat` that this rank updates."""
        wire = flat.to(self._dtype)
        if self._whole:
            yield self._whole[index % len(self._whole)].all_reduce(wire)
            flat.copy_(wire)
            return
        inside, across = self._levels[index % len(self._levels)]
        yield inside.reduce_scatter(wire)
        if across.size > 1:
            yield across.all_reduce(inside.part(wire))
        if self._gathers:
            yield inside.all_gather(wire)
            flat.copy_(wire)
        elif wire is not flat:
            inside.part(flat).copy_(inside.part(wire))

    def reduce_into(self, index: int, flat: Tensor, owned: Tensor, first: bool) -> Transfers:
        """Stage 2: adds the group's sum to this rank's own slice."""
        inside, _ = self._levels[index % len(self._levels)]
        wire = flat.to(self._dtype)
        yield inside.reduce_scatter(wire)
        (owned.copy_ if first else owned.add_)(inside.part(wire))

    def join_copies(self, index: int, owned: Tensor) -> Transfers:
        _, across = self._levels[index % len(self._levels)]
        if across.size > 1:
            wire = owned.to(self._dtype)
            yield across.all_reduce(wire)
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
