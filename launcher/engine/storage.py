"""Allocating a rank's weights, masters and gradients. No model is touched, so `gacc plan` runs it on meta tensors."""

import logging
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from gacc.launcher.config.schema import Config
from gacc.launcher.distributed.collectives import Group, Pending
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
    """The memory of the buckets of stages 0 to 2, with the weights not yet filled."""

    def __init__(self, setup: Setup, layout: EngineLayout) -> None:
        mesh = setup.mesh
        self.group = mesh.group("shard") if layout.zero_stage > 0 else mesh.group()
        self.reducer, gradients = _make_reducer(setup, layout, self.group)
        self.weights = [torch.empty(b.numel, dtype=b.dtype, device=mesh.world.device) for b in layout.buckets]
        self.masters: list[Tensor] = []
        """This rank's fp32 slice of each low-precision bucket. An fp32 bucket is its own master."""
        self.pieces: list[Piece] = []
        for bucket, weights, grads in zip(layout.buckets, self.weights, gradients, strict=True):
            own_weights = self.group.part(weights)
            if bucket.dtype == torch.float32:
                self.pieces += _pieces(bucket, self.group.rank, grads, own_weights, None)
            else:
                masters = torch.empty_like(own_weights, dtype=torch.float32)
                self.masters.append(masters)
                self.pieces += _pieces(bucket, self.group.rank, grads, masters, own_weights)


class ShardedStorage:
    """The memory of stage 3's buckets: this rank's shards for the whole run, and a whole bucket while it is gathered.

    The shards of trained buckets are the fp32 masters, which are cast as they are gathered. A whole bucket keeps one
    storage, which shrinks to nothing, so that the weights which autograd saved are valid again after the next gather.
    """

    def __init__(
        self,
        setup: Setup,
        layout: ShardLayout,
        set_in_use: Callable[[int, bool], None],
        was_changed: Callable[[int], bool] = lambda index: False,
    ) -> None:
        """`set_in_use` is told when a bucket's use starts and ends. `was_changed` is asked before one is freed."""
        config = setup.config
        device = setup.mesh.world.device
        self._buckets = layout.buckets
        self._set_in_use = set_in_use
        self._was_changed = was_changed
        self._groups = [setup.mesh.group("shard", communicator=index) for index in range(config.groups.broadcast)]
        self._rank = self._groups[0].rank
        self.reducer = _make_span_reducer(setup, layout)

        masters = [torch.empty(b.shard_numel, dtype=torch.float32, device=device) for b in layout.trained]
        frozen = [torch.empty(b.shard_numel, dtype=b.dtype, device=device) for b in layout.frozen]
        self.shards = masters + frozen
        self.pieces: list[Piece] = []
        for bucket, grads, master in zip(layout.trained, self.reducer.owned, masters, strict=True):
            self.pieces += _pieces(bucket, self._rank, grads, master, None)

        self.wholes: list[Tensor] = []
        for index, bucket in enumerate(self._buckets):
            self.wholes.append(torch.empty(bucket.numel, dtype=bucket.dtype, device=device))
            self._resize(index, 0)
        self._gathers: dict[int, Pending] = {}
        """The gather of each bucket that has memory. It may still be under way."""
        self._in_use: set[int] = set()
        """Gathered buckets whose reads are not intercepted."""
        self._changed: dict[int, Tensor] = {}
        """This rank's slice of each bucket that the user's code has changed, until `keep_changes`."""

    def views(self, index: int) -> dict[str, Tensor]:
        """The places of a bucket's tensors. They have memory, with no values, until `free`."""
        self._resize(index, self.wholes[index].nbytes)
        return self._buckets[index].views(self.wholes[index])

    def free(self, index: int) -> None:
        self._set_in_use(index, False)
        self._resize(index, 0)

    def slices(self, index: int) -> list[tuple[int, Tensor]]:
        """For each tensor of a bucket, the offset and the values of this rank's slice of it. That may be empty."""
        bucket = self._buckets[index]
        shard = self.shards[index]
        found = {tensor.name: (0, shard[:0]) for tensor in bucket.tensors}
        for segment in bucket.segments(self._rank):
            found[segment.name] = segment.tensor_offset, shard.narrow(0, segment.shard_offset, segment.length)
        return list(found.values())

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

    def keep_changes(self) -> None:
        """Copies the changed values to the shards. Done any earlier, a change that is undone would round a master."""
        for index, values in self._changed.items():
            keep_changes(self.shards[index], values)
        self._changed = {}

    def _start_gather(self, index: int) -> None:
        whole = self.wholes[index]
        group = self._groups[index % len(self._groups)]
        self._resize(index, whole.nbytes)
        group.part(whole).copy_(self._changed.get(index, self.shards[index]))
        self._gathers[index] = group.all_gather(whole)

    def _resize(self, index: int, size: int) -> None:
        storage = self.wholes[index].untyped_storage()
        if storage.resizable():  # On a CPU, `.numpy()` fixes its size for good. That bucket then keeps its memory.
            storage.resize_(size)


def prefetches(config: Config) -> bool:
    """Whether weights travel while the model computes."""
    return config.sharding.overlap and not config.groups.compute_stream


def communicator_count(setup: Setup, key: str, asked: int, own_buckets: int) -> int:
    """The number of communicators that the config's `key` asks for, lowered to the number of buckets."""
    # Pipeline stages have different numbers of buckets, and all ranks must make the same groups.
    limit = max([1, *setup.mesh.world.gather(own_buckets)])
    if asked > limit:
        where = " outside the blocks" if setup.config.sharding.stage == 3 else ""
        log.warning("%s=%d is lowered to %d%s, the number of buckets", key, asked, limit, where)
    return min(asked, limit)


def _pieces(bucket: Bucket, rank: int, grads: Tensor, masters: Tensor, weights: Tensor | None) -> list[Piece]:
    """Cuts a rank's shard of a bucket into one piece for each tensor in it."""
    specs = {tensor.name: tensor for tensor in bucket.tensors}
    pieces = []
    for segment in bucket.segments(rank):
        name = segment.name
        place = slice(segment.shard_offset, segment.shard_offset + segment.length)
        working = None if weights is None else weights[place]
        pieces.append(Piece(name, segment.tensor_offset, grads[place], masters[place], working, spec=specs[name]))
    return pieces


def _wire_dtype(config: Config) -> torch.dtype:
    """The dtype in which gradients travel."""
    if config.bucket.reduce_dtype == "auto":
        return DTYPES[config.accumulation.dtype]
    return DTYPES[config.bucket.reduce_dtype]


def _make_reducer(setup: Setup, layout: EngineLayout, group: Group) -> tuple[Reducer, list[Tensor]]:
    """The reducer of stages 0 to 2, and this rank's slice of each bucket's summed gradient."""
    config = setup.config
    buckets = layout.buckets
    dtype = DTYPES[config.accumulation.dtype]
    device = setup.mesh.world.device
    communicators = communicator_count(setup, "groups.reduce", config.groups.reduce, len(buckets))
    routes = Routes(setup.mesh, layout.zero_stage, config.groups.hierarchical, communicators, _wire_dtype(config))

    may_overlap = layout.overlap and config.bucket.overlap and config.clip.after_reduce
    overlap = may_overlap and not config.groups.compute_stream
    buffers: Buffers
    if layout.zero_stage == 2 and group.size > 1:
        buffers = Pooled(buckets, routes, dtype, device)
        eager = True  # Even without overlap, since a buffer goes back to the pool only once it is reduced.
        is_serial = not overlap
    else:
        has_peers = setup.mesh.size(*DATA) > 1
        buffers = Resident(buckets, group, routes if has_peers else None, dtype, device)
        eager = overlap and has_peers
        is_serial = config.groups.compute_stream
    window = Window(0 if is_serial else max(2, communicators))
    return Reducer(buckets, buffers, window, eager), buffers.owned


def _make_span_reducer(setup: Setup, layout: ShardLayout) -> SpanReducer:
    config = setup.config
    # Stage 3's gradients take the route of stage 2.
    routes = Routes(setup.mesh, 2, False, config.groups.reduce, _wire_dtype(config))
    overlap = config.bucket.overlap and not config.groups.compute_stream
    window = Window(config.groups.reduce if overlap else 0)
    return SpanReducer(layout.trained, routes, window, DTYPES[config.accumulation.dtype], setup.mesh.world.device)
