"""Where a rank's first weights come from: the fourth phase of building."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.distributed.mesh import HOLDERS, SHARDS, GroupsBySplit, Mesh
from gacc.launcher.model.first_weights import WeightSource
from gacc.ops.layout import Bucket
from gacc.ops.shard import Piece


class ModelWeights:
    """This rank's slices of a model that a task built whole, with the values that the first data-parallel rank has.

    Every rank must make it before the parameters move into the buckets, which frees the task's own tensors. It has
    nothing for parameters on the meta device.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module, buckets: Iterable[Bucket], mesh: Mesh, on_host: bool = False) -> None:
        """With `on_host` the slices wait in host memory, for a device that has no room for masters."""
        self._device = torch.device("cpu") if on_host else mesh.world.device
        built = {name: p for name, p in model.named_parameters() if not p.is_meta}
        self._slices: dict[str, tuple[int, Tensor]] = {}
        """By a parameter's name, the offset of this rank's slice, and its values."""
        holders = GroupsBySplit(mesh, HOLDERS)
        for bucket in buckets:
            if any(tensor.name in built for tensor in bucket.tensors):
                self._set_aside(bucket, built, mesh, holders.of(bucket.split))

    def _set_aside(self, bucket: Bucket, built: Mapping[str, Tensor], mesh: Mesh, holders: Group) -> None:
        flat = torch.zeros(bucket.numel, dtype=torch.float32, device=mesh.world.device)
        views = {name: view for name, view in bucket.views(flat).items() if name in built}
        for name, view in views.items():
            view.copy_(built[name])
        holders.broadcast(flat).wait()
        shard_rank = mesh.index(*SHARDS[bucket.split]) if bucket.ranks > 1 else 0
        for segment in bucket.segments(shard_rank):
            if segment.name in views:
                values = views[segment.name].view(-1).narrow(0, segment.tensor_offset, segment.length)
                self._slices[segment.name] = (segment.tensor_offset, values.to(self._device, copy=True))

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if name in self._slices:
            start, values = self._slices.pop(name)  # Each is read once, and its memory is then free.
            out.copy_(values.narrow(0, offset - start, len(out)))


@torch.no_grad()
def fill(pieces: Iterable[Piece], source: WeightSource) -> None:
    """Sets this rank's masters and working weights. `Engine.publish` then sends them to the other ranks.

    `source` counts the elements of this rank's part of a split tensor, as `placements.Parts` does.
    """
    for piece in pieces:
        source.fill(piece.name, piece.local_offset, piece.master)
        if piece.weight is not None:
            piece.weight.copy_(piece.master)
