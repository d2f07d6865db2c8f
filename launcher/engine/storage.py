"""Allocating a rank's weights, masters and gradients. No model is touched, so `gacc plan` runs it on meta tensors."""

import logging
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.collectives import Pending
from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine.buffers import Buffers, Pooled, Resident
from gacc.launcher.engine.interface import Setup
from gacc.launcher.engine.layout import EngineLayout
from gacc.launcher.engine.reduction import Reducer, SpanReducer
from gacc.launcher.engine.routes import Routes, Window
from gacc.launcher.engine.shard_layout import ShardLayout
from gacc.launcher.engine.watch import keep_changes
from gacc.launcher.model.parameters import DTYPES
from gacc.ops.layout import Bucket
from gacc.ops.shard import Piece

log = logging.getLogger(__name__)


class BucketStorage:
    """The buckets' memory, with the weights not yet filled."""

    def __init__(self, setup: Setup, layout: EngineLayout) -> None:
        self.group = setup.mesh.group("shard") if layout.zero_stage else setup.mesh.group()
        buffers, window, eager = make_reduction(setup, layout.buckets, layout.zero_stage, layout.overlap)
        self.reducer = Reducer(layout.buckets, buffers, window, eager)
        self.weights = [torch.empty(b.numel, dtype=b.dtype, device=setup.mesh.world.device) for b in layout.buckets]
        self.masters: list[Tensor] = []
        """This rank's fp32 slice of each low-precision bucket. An fp32 bucket is its own master."""
        self.pieces: list[Piece] = []
        for bucket, weights, grads in zip(layout.buckets, self.weights, buffers.owned, strict=True):
            masters = own = self.group.part(weights)
            if low := bucket.dtype != torch.float32:
                self.masters.append(masters := torch.empty_like(own, dtype=torch.float32))
            self.pieces += _pieces(bucket, self.group.rank, grads, masters, own if low else None)


class ShardedStorage:
    """The memory of stage 3's buckets: this rank's shards for good, and each whole bucket while it is gathered.

    The shards of trained buckets are the fp32 masters, which are cast as they are gathered. A whole bucket keeps one
    storage, which shrinks to nothing, so that the weights which autograd saved are good again after the next gather.
    """

    def __init__(
        self,
        setup: Setup,
        layout: ShardLayout,
        on_gathered: Callable[[int, bool], None],
        was_changed: Callable[[int], bool] = lambda index: False,
    ) -> None:
        """`was_changed` is asked about each bucket that is about to be freed."""
        config, mesh, device = setup.config, setup.mesh, setup.mesh.world.device
        self._buckets, self._on_gathered, self._was_changed = layout.buckets, on_gathered, was_changed
        self._groups = [mesh.group("shard", communicator=index) for index in range(config.groups.broadcast)]
        routes = Routes(mesh, 2, False, config.groups.reduce, wire_dtype(setup))
        window = Window(config.groups.reduce if config.bucket.overlap and not config.groups.compute_stream else 0)
        self.reducer = SpanReducer(layout.trained, routes, window, DTYPES[config.accumulation.dtype], device)
        dtypes = [torch.float32] * len(layout.trained) + [bucket.dtype for bucket in layout.frozen]
        self.shards = [
            torch.empty(bucket.shard_numel, dtype=dtype, device=device)
            for bucket, dtype in zip(self._buckets, dtypes, strict=True)
        ]
        self.pieces: list[Piece] = []
        for bucket, grads, masters in zip(layout.trained, self.reducer.owned, self.shards, strict=False):
            self.pieces += _pieces(bucket, self._groups[0].rank, grads, masters, None)
        self.wholes: list[Tensor] = []
        for index, bucket in enumerate(self._buckets):
            self.wholes.append(torch.empty(bucket.numel, dtype=bucket.dtype, device=device))
            self._resize(index, 0)
        self._held: dict[int, Pending] = {}
        self._in_use: set[int] = set()
        """The held buckets whose reads are not noticed."""
        self._changed: dict[int, Tensor] = {}
        """This rank's part of each bucket that the user's code has changed, until `keep_changes`."""

    def views(self, index: int) -> dict[str, Tensor]:
        """The places of a bucket's tensors. They have memory, with no values, until `free`."""
        self._resize(index, self.wholes[index].nbytes)
        return self._buckets[index].views(self.wholes[index])

    def parts(self, index: int) -> list[tuple[int, Tensor]]:
        """For each tensor of a bucket, the offset and the values of this rank's run of it."""
        bucket, shard = self._buckets[index], self.shards[index]
        segments = bucket.segments(self._groups[0].rank)
        runs = {each.name: (each.tensor_offset, shard.narrow(0, each.shard_offset, each.length)) for each in segments}
        return [runs.get(tensor.name, (0, shard[:0])) for tensor in bucket.tensors]

    def hold(self, needed: Sequence[int], ahead: Sequence[int] = ()) -> None:
        for index in (*needed, *ahead):
            if index not in self._held:
                whole, group = self.wholes[index], self._groups[index % len(self._groups)]
                self._resize(index, whole.nbytes)
                group.part(whole).copy_(self._changed.get(index, self.shards[index]))
                self._held[index] = group.all_gather(whole)
        for index in needed:
            self._held[index].wait()
            self._in_use.add(index)
            self._on_gathered(index, True)

    def release(self, needed: Collection[int] = (), ahead: Collection[int] = ()) -> None:
        for index in self._in_use.difference(needed):
            self._in_use.remove(index)
            self._on_gathered(index, False)
        for index in self._held.keys() - needed - set(ahead):
            self._held.pop(index).wait()
            if self._was_changed(index):
                self._changed[index] = self._groups[0].part(self.wholes[index]).clone()
            self._resize(index, 0)

    def keep_changes(self) -> None:
        """Gives the shards the changed values. It comes last, so that a change which was undone rounds no master."""
        for index, values in self._changed.items():
            keep_changes(self.shards[index], values)
        self._changed = {}

    def free(self, index: int) -> None:
        self._on_gathered(index, False)
        self._resize(index, 0)

    def _resize(self, index: int, size: int) -> None:
        storage = self.wholes[index].untyped_storage()
        if storage.resizable():  # On a CPU, `.numpy()` fixes its size for good. That bucket then keeps its memory.
            storage.resize_(size)


def _pieces(bucket: Bucket, rank: int, grads: Tensor, masters: Tensor, weights: Tensor | None) -> list[Piece]:
    specs, pieces = {tensor.name: tensor for tensor in bucket.tensors}, []
    for segment in bucket.segments(rank):
        name, run = segment.name, slice(segment.shard_offset, segment.shard_offset + segment.length)
        working = None if weights is None else weights[run]
        pieces.append(Piece(name, segment.tensor_offset, grads[run], masters[run], working, spec=specs[name]))
    return pieces


def prefetches(config: Config) -> bool:
    """Whether weights travel while the model computes."""
    return config.sharding.overlap and not config.groups.compute_stream


def communicator_count(setup: Setup, key: str, asked: int, own_buckets: int) -> int:
    """The number that `key` asks for, lowered to the number of buckets."""
    buckets = max(setup.mesh.world.gather(own_buckets))  # Pipeline stages differ, and all must make the same groups.
    if asked > max(buckets, 1):
        where = " outside the blocks" if setup.config.sharding.stage == 3 else ""
        log.warning("%s=%d is lowered to %d%s, the number of buckets", key, asked, max(buckets, 1), where)
    return max(min(asked, buckets), 1)


def wire_dtype(setup: Setup) -> torch.dtype:
    asked = setup.config.bucket.reduce_dtype
    return DTYPES[setup.config.accumulation.dtype if asked == "auto" else asked]


def make_reduction(setup: Setup, buckets: Sequence[Bucket], stage: int, overlap: bool) -> tuple[Buffers, Window, bool]:
    """The gradients' memory, the reductions that may be under way, and whether those start during backward."""
    config, mesh = setup.config, setup.mesh
    group = mesh.group("shard") if stage else mesh.group()
    pooled = stage == 2 and group.size > 1
    overlap = overlap and config.bucket.overlap and config.clip.after_reduce and not config.groups.compute_stream

    count = communicator_count(setup, "groups.reduce", config.groups.reduce, len(buckets))
    routes = Routes(mesh, stage, config.groups.hierarchical, count, wire_dtype(setup))
    dtype, device, shared = DTYPES[config.accumulation.dtype], mesh.world.device, mesh.size(*DATA) > 1
    buffers: Buffers = (
        Pooled(buckets, routes, dtype, device)
        if pooled
        else Resident(buckets, group, routes if shared else None, dtype, device)
    )
    # Without overlap, stage 2 still reduces each bucket when it is ready, or it could not free it.
    serial = config.groups.compute_stream or (pooled and not overlap)
    return buffers, Window(0 if serial else max(2, count)), pooled or (overlap and shared)
