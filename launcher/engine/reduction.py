"""Reducing gradients: each bucket is summed over the ranks once backward has completed it."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from gacc.launcher.engine.buffers import Buffers, usual_size
from gacc.launcher.engine.routes import Routes, Window
from gacc.launcher.errors import GaccError
from gacc.ops.layout import Bucket


class Reducer:
    """Hands out each gradient's place in its bucket, and reduces the buckets in order.

    Buckets are never cleared: a tensor's first write overwrites, and those not written are zeroed. With `eager`, a
    bucket is reduced as soon as it and all those before it are complete. Otherwise that waits for the end of backward,
    or for `finish` where buckets gather all the micro-batches.
    """

    def __init__(self, buckets: Sequence[Bucket], buffers: Buffers, window: Window, eager: bool) -> None:
        self._buffers, self._window, self._eager = buffers, window, eager
        self._names = [[tensor.name for tensor in bucket.tensors] for bucket in buckets]
        self.bucket_of = {name: index for index, names in enumerate(self._names) for name in names}
        self._awaited: list[set[str]] | None = None
        self._written: set[str] = set()
        self._used: set[str] = set()
        self._reduced = 0
        self._first, self._last = True, False

    def begin_backward(self, last: bool) -> bool:
        """Starts a micro-batch. Returns whether it can reduce during backward, if told what to `expect`."""
        self._window.drain()
        self._last, self._awaited = last, None
        return self._eager and (last or not self._buffers.accumulates)

    def expect(self, reached: Collection[str]) -> None:
        """Names the parameters that this backward will reach, so that unused ones hold nothing up."""
        self._awaited = [{name for name in names if name in reached} for names in self._names]

    def destination(self, name: str) -> tuple[Tensor, bool]:
        """Where to write a gradient, and whether this is its first write."""
        if self.bucket_of[name] < self._reduced:
            raise GaccError(
                f"{name} got a gradient after its bucket had been reduced: a backward pass runs inside "
                "another. Use non-reentrant checkpointing, or bucket.overlap=false with sharding.stage=1."
            )
        fresh = name not in self._written
        self._written.add(name)
        self._used.add(name)
        return self._buffers.view(self.bucket_of[name], name), fresh

    @property
    def written(self) -> frozenset[str]:
        """The parameters whose next write adds to their gradient."""
        return frozenset(self._written)

    def note_written(self, names: Collection[str]) -> None:
        """Notes writes that asked for no `destination`, as in the replay of a CUDA graph."""
        self._written.update(names)
        self._used.update(names)

    def complete(self, name: str) -> None:
        """Notes that a gradient is final, and reduces the buckets that are then ready."""
        if self._awaited is not None:
            self._awaited[self.bucket_of[name]].discard(name)
            while self._reduced < len(self._names) and not self._awaited[self._reduced]:
                self._reduce_next()

    def end_backward(self) -> None:
        if not self._buffers.accumulates:
            self._reduce_rest()

    def local(self) -> dict[str, Tensor]:
        """This rank's unreduced gradients."""
        return {name: view for index in range(len(self._names)) for name, view in self._views(index).items()}

    def finish(self) -> set[str]:
        """Completes the update's reductions. Returns the parameters that had a gradient."""
        if self._buffers.accumulates:
            self._reduce_rest()
        self._window.drain()
        used, self._used, self._first = self._used, set(), True
        return used

    def _views(self, index: int) -> dict[str, Tensor]:
        views = {name: self._buffers.view(index, name) for name in self._names[index]}
        for name in views.keys() - self._written:
            views[name].zero_()
        return views

    def _reduce_next(self) -> None:
        self._views(self._reduced)
        self._window.add(self._buffers.reduce(self._reduced, self._first, self._last))
        self._reduced += 1

    def _reduce_rest(self) -> None:
        while self._reduced < len(self._names):
            self._reduce_next()
        self._reduced, self._first = 0, False
        self._written.clear()


class SpanReducer:
    """Stage 3's gradients: a bucket's buffer exists from its first write until its span of backward ends.

    A tied weight is reduced after each of its uses, so that its whole gradient is not held through all the blocks.
    No other reduction is under way beside an oversized gradient, such as a vocabulary's.
    """

    def __init__(
        self, buckets: Sequence[Bucket], routes: Routes, window: Window, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._buckets, self._routes, self._window = buckets, routes, window
        self._usual = usual_size(buckets)
        self.bucket_of = {tensor.name: index for index, bucket in enumerate(buckets) for tensor in bucket.tensors}
        self.owned = [torch.zeros(bucket.shard_numel, dtype=dtype, device=device) for bucket in buckets]
        self._lent: dict[int, tuple[Tensor, dict[str, Tensor]]] = {}
        self._written: set[str] = set()
        self._used: set[str] = set()
        self._reduced: set[int] = set()

    def destination(self, name: str) -> tuple[Tensor, bool]:
        """Where to write a gradient, and whether this is its first write."""
        fresh = name not in self._written
        self._written.add(name)
        self._used.add(name)
        return self._borrow(self.bucket_of[name])[1][name], fresh

    def complete(self, name: str) -> None:
        """Starts nothing, since ranks may complete different parameters."""

    def reduce(self, indices: Iterable[int]) -> None:
        """Adds the ranks' sum of each bucket to this rank's slice. Indices past the last are frozen buckets."""
        for index in (index for index in indices if index < len(self._buckets)):
            buffer, views = self._borrow(index)
            for name in views.keys() - self._written:
                views[name].zero_()
            self._written -= views.keys()
            self._window.make_room()
            self._window.add(self._routes.reduce_into(index, buffer, self.owned[index], index not in self._reduced))
            self._reduced.add(index)
            del self._lent[index]
            if self.is_oversized(index):
                self._window.drain()

    def is_oversized(self, index: int) -> bool:
        return index < len(self._buckets) and self._buckets[index].numel > self._usual

    def finish(self) -> set[str]:
        """Completes the update's reductions. Returns the parameters that had a gradient."""
        if self._written:
            raise GaccError(
                f"{min(self._written)} got a gradient outside the part of backward in which sharding.stage=3 had "
                "gathered it. Name it in sharding.keep_whole, or use sharding.stage=2."
            )
        self._window.drain()
        for index, owned in enumerate(self.owned):
            self._window.add(self._routes.reduce_replicas(index, owned if index in self._reduced else owned.zero_()))
        self._window.drain()
        used, self._used, self._reduced = self._used, set(), set()
        return used

    def _borrow(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        if index not in self._lent:
            if self.is_oversized(index):
                self._window.drain()
            buffer = self.owned[index].new_empty(self._buckets[index].numel)
            self._lent[index] = buffer, self._buckets[index].views(buffer)
        return self._lent[index]
