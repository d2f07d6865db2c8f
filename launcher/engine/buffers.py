"""The memory behind gradient buckets: kept for good at stages 0 and 1, lent from a pool at stage 2."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.engine.routes import Routes, Transfers
from gacc.ops.layout import Bucket


class Buffers(Protocol):
    accumulates: bool
    """True if a bucket gathers all the micro-batches and is reduced once; false if once for each."""
    owned: list[Tensor]
    """For each bucket, where this rank's slice of the sum ends up."""

    def view(self, index: int, name: str) -> Tensor:
        """Where a parameter's gradient is to be written now."""

    def reduce(self, index: int, first: bool, last: bool) -> Transfers: ...


def usual_size(buckets: Sequence[Bucket]) -> int:
    """The elements of the largest bucket that is not tied and not far above the median."""
    sizes = sorted(bucket.numel for bucket in buckets if not bucket.tied)
    return max((size for size in sizes if size <= 2 * sizes[len(sizes) // 2]), default=0)


class Resident:
    accumulates = True

    def __init__(
        self,
        buckets: Sequence[Bucket],
        group: Group,
        routes: Routes | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._routes = routes
        self._flats = [torch.zeros(bucket.numel, dtype=dtype, device=device) for bucket in buckets]
        self._views = [bucket.views(flat) for bucket, flat in zip(buckets, self._flats, strict=True)]
        self.owned = [group.part(flat) for flat in self._flats]

    def view(self, index: int, name: str) -> Tensor:
        return self._views[index][name]

    def reduce(self, index: int, first: bool, last: bool) -> Transfers:
        return iter(()) if self._routes is None else self._routes.reduce(index, self._flats[index])


class Pooled:
    """Stage 2's gradient memory: a bucket borrows a buffer at its first write, and returns it once reduced.

    Tied weights are written at both ends of backward, so they keep a buffer of their own. One large
    tensor must not set the size of every buffer in the pool, so it borrows from the allocator instead.
    """

    accumulates = False

    def __init__(self, buckets: Sequence[Bucket], routes: Routes, dtype: torch.dtype, device: torch.device) -> None:
        self._buckets = buckets
        self._routes = routes
        self._like = torch.empty(0, dtype=dtype, device=device)
        self._size = usual_size(buckets)
        self._free: list[Tensor] = []
        self._own = {i: self._like.new_zeros(bucket.numel) for i, bucket in enumerate(buckets) if bucket.tied}
        self._lent: dict[int, tuple[Tensor, dict[str, Tensor]]] = {}
        self.owned = [self._like.new_zeros(bucket.shard_numel) for bucket in buckets]

    def _take(self, index: int) -> Tensor:
        numel = self._buckets[index].numel
        if index in self._own:
            return self._own[index]
        if numel > self._size:
            return self._like.new_empty(numel)
        return self._free.pop() if self._free else self._like.new_zeros(self._size)

    def view(self, index: int, name: str) -> Tensor:
        if index not in self._lent:
            buffer = self._take(index)
            self._lent[index] = buffer, self._buckets[index].views(buffer)
        return self._lent[index][1][name]

    def reduce(self, index: int, first: bool, last: bool) -> Transfers:
        buffer, _ = self._lent.pop(index)
        yield from self._routes.reduce_into(index, buffer[: self._buckets[index].numel], self.owned[index], first)
        if index not in self._own and len(buffer) == self._size:
            self._free.append(buffer)
        del buffer, _
        if last:
            yield from self._routes.reduce_replicas(index, self.owned[index])
