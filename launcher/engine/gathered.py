"""Stage 3's whole buckets, which have memory only while they are gathered. No model is touched here."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Pending
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.shard_layout import ShardLayout


class GatheredBuckets:
    """Gathers and frees the buckets.

    A whole bucket keeps one storage, which shrinks to nothing, so that the weights which autograd saved are valid again
    after the next gather.
    """

    def __init__(
        self,
        setup: Setup,
        layout: ShardLayout,
        shards: Sequence[Tensor],
        set_in_use: Callable[[int, bool], None],
        was_changed: Callable[[int], bool] = lambda index: False,
    ) -> None:
        """`shards` has this rank's slice of each bucket, which is cast as it is gathered.

        `set_in_use` is told when a bucket's use starts and ends. `was_changed` is asked before one is freed.
        """
        communicators = range(setup.config.groups.broadcast)
        self._buckets = layout.buckets
        self._shards = shards
        self._set_in_use = set_in_use
        self._was_changed = was_changed
        self._groups = [setup.mesh.group("shard", communicator=index) for index in communicators]
        self.wholes: list[Tensor] = []
        for index, bucket in enumerate(self._buckets):
            self.wholes.append(torch.empty(bucket.numel, dtype=bucket.dtype, device=setup.mesh.world.device))
            self._resize(index, 0)
        self._gathers: dict[int, Pending] = {}
        """The gather of each bucket that has memory. It may still be under way."""
        self._in_use: set[int] = set()
        """Gathered buckets whose reads are not intercepted."""
        self._changed: dict[int, Tensor] = {}
        """This rank's slice of each bucket that the user's code has changed, until `take_changes`."""

    def views(self, index: int) -> dict[str, Tensor]:
        """The places of a bucket's tensors. They have memory, with no values, until `free`."""
        self._resize(index, self.wholes[index].nbytes)
        return self._buckets[index].views(self.wholes[index])

    def free(self, index: int) -> None:
        self._set_in_use(index, False)
        self._resize(index, 0)

    def gather(self, needed: Sequence[int], prefetch: Sequence[int] = ()) -> None:
        for index in (*needed, *prefetch):
            if index not in self._gathers:
                self._start_gather(index)
        for index in needed:
            self._gathers[index].wait()
            self._in_use.add(index)
            self._set_in_use(index, True)

    def free_except(self, needed: Collection[int], idle: Collection[int]) -> None:
        for index in self._in_use.difference(needed):
            self._in_use.remove(index)
            self._set_in_use(index, False)
        for index in self._gathers.keys() - needed - set(idle):
            self._gathers.pop(index).wait()
            if self._was_changed(index):
                self._changed[index] = self._groups[0].part(self.wholes[index]).clone()
            self._resize(index, 0)

    def take_changes(self) -> dict[int, Tensor]:
        """This rank's slice of each bucket that has been changed. The shards must get them before the next gather."""
        changed = self._changed
        self._changed = {}
        return changed

    def _start_gather(self, index: int) -> None:
        whole = self.wholes[index]
        group = self._groups[index % len(self._groups)]
        self._resize(index, whole.nbytes)
        group.part(whole).copy_(self._changed.get(index, self._shards[index]))
        self._gathers[index] = group.all_gather(whole)

    def _resize(self, index: int, size: int) -> None:
        storage = self.wholes[index].untyped_storage()
        if storage.resizable():  # On a CPU, `.numpy()` fixes its size for good. That bucket then keeps its memory.
            storage.resize_(size)
