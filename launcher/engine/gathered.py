"""Stage 3's whole buckets, which have memory only while they are gathered. No model is touched here."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Pending
from gacc.launcher.distributed.mesh import SHARDS, GroupsBySplit
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.pool import BufferPool
from gacc.launcher.engine.shard_layout import ShardLayout
from gacc.ops.torch_private import can_swap_memory, swap_memory


class GatheredBuckets:
    """Gathers and frees the buckets.

    A whole bucket keeps one storage, into which each gather moves the memory of a buffer from the pool. So the weights
    that autograd saved are valid again after the next gather, wherever that puts them. In between, the storage is
    empty, so that a view of a freed bucket cannot show the values of the next bucket to use the buffer.

    torch 2.11 cannot move memory between storages, so there each gather asks the allocator.
    """

    def __init__(
        self,
        setup: Setup,
        layout: ShardLayout,
        shards: Sequence[Tensor],
        pool: BufferPool,
        set_in_use: Callable[[int, bool], None],
        was_changed: Callable[[int], bool] = lambda index: False,
    ) -> None:
        """`shards` has this rank's slice of each bucket, which is cast as it is gathered.

        `set_in_use` is told when a bucket's use starts and ends. `was_changed` is asked before one is freed.
        """
        groups = GroupsBySplit(setup.mesh, SHARDS, setup.config.groups.broadcast)
        self._buckets = layout.buckets
        self._shards = shards
        self._pool = pool
        self._set_in_use = set_in_use
        self._was_changed = was_changed
        self._groups = [groups.of(bucket.split, index) for index, bucket in enumerate(self._buckets)]
        self.wholes: list[Tensor] = []
        for bucket in self._buckets:
            whole = torch.empty(bucket.numel, dtype=bucket.dtype, device=setup.mesh.world.device)
            whole.untyped_storage().resize_(0)
            self.wholes.append(whole)
        self._borrowed: dict[int, Tensor] = {}
        """For each bucket that has memory, the pool's buffer that it came from, which is empty meanwhile."""
        self._gathers: dict[int, Pending] = {}
        """The gather of each bucket that has memory. It may still be under way."""
        self._in_use: set[int] = set()
        """Gathered buckets whose reads are not intercepted."""
        self._changed: dict[int, Tensor] = {}
        """This rank's slice of each bucket that the user's code has changed, until `take_changes`."""

    def views(self, index: int) -> dict[str, Tensor]:
        """The places of a bucket's tensors. They have memory, with no values, until `free`."""
        whole = self.wholes[index]
        whole.untyped_storage().resize_(whole.nbytes)
        return self._buckets[index].views(whole)

    def free(self, index: int) -> None:
        self._set_in_use(index, False)
        self.wholes[index].untyped_storage().resize_(0)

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
                self._changed[index] = self._groups[index].part(self.wholes[index]).clone()
            self._give_back(index)

    def take_changes(self) -> dict[int, Tensor]:
        """This rank's slice of each bucket that has been changed. The shards must get them before the next gather."""
        changed = self._changed
        self._changed = {}
        return changed

    def _start_gather(self, index: int) -> None:
        whole = self.wholes[index]
        group = self._groups[index]
        if index not in self._borrowed:
            self._borrow(index)
        group.part(whole).copy_(self._changed.get(index, self._shards[index]))
        self._gathers[index] = group.all_gather(whole)

    def _borrow(self, index: int) -> None:
        whole = self.wholes[index]
        storage = whole.untyped_storage()
        if can_swap_memory:
            storage.resize_(0)  # Some ops on a stale view, such as `set_`, give a storage memory of their own.
            self._borrowed[index] = self._pool.take(whole.numel(), whole.dtype)
            swap_memory(whole, self._borrowed[index])
        else:
            self._borrowed[index] = torch.empty_like(whole, device="meta")  # `gacc plan` counts only tensors.
            storage.resize_(whole.nbytes)

    def _give_back(self, index: int) -> None:
        whole = self.wholes[index]
        storage = whole.untyped_storage()
        if not storage.resizable() or (whole.is_cpu and storage.is_shared()):
            return  # A NumPy array or another process has the address, so the bucket keeps this memory for good.
        buffer = self._borrowed.pop(index)
        if can_swap_memory:
            swap_memory(whole, buffer)
            self._pool.give(buffer)
        else:
            self._pool.discard(whole)
            storage.resize_(0)
