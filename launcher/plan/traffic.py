"""A mesh whose collectives send nothing, and count what they would."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Allocate, Group, Pending
from gacc.launcher.distributed.mesh import GRID, Axis, Mesh, Partition
from gacc.launcher.distributed.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class _DryWorld(World):
    def gather(self, value: T) -> list[T]:
        return [value]

    def broadcast_object(self, value: T) -> T:
        return value


class _DryGroup(Group):
    def __init__(self, ranks: Sequence[int], mesh: "DryMesh") -> None:
        super().__init__(ranks, mesh.world.rank, None, in_order=False)
        self._mesh = mesh

    def _send(self, size: int) -> Pending:
        """Counts all of a buffer but this rank's slice as sent."""
        self._mesh.sent += size * (self.size - 1) / self.size
        return Pending()

    def all_reduce(self, tensor: Tensor) -> Pending:
        return self._send(2 * tensor.nbytes)

    def all_gather(self, flat: Tensor) -> Pending:
        return self._send(flat.nbytes)

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Pending:
        rows = sum(sent_sizes)
        if rows:
            self._mesh.sent += sent.nbytes // rows * (rows - sent_sizes[self.rank])
        return Pending(holds=sent)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Pending:
        return Pending()

    def reduce_scatter_into(self, own: Tensor, flat: Tensor) -> Pending:
        self._send(flat.nbytes)
        receives = self._mesh.device == "cpu"
        return Pending(holds=flat.new_empty(self.size - 2, len(own)) if receives else None)

    def reduce_scatter(self, flat: Tensor, allocate: Allocate | None = None) -> Pending:
        self._send(flat.nbytes)
        # gloo's receives into a buffer of its own; NCCL's is in place.
        receives = self._mesh.device == "cpu" and self.size > 1
        return Pending(holds=self._receive_buffer(flat, allocate) if receives else None)


class DryMesh(Mesh):
    """The mesh as its first rank sees it. Every rank of a pipeline stage sends as much, and none holds more."""

    def __init__(self, axes: Mapping[Axis, int], device: str) -> None:
        super().__init__(_DryWorld(torch.device("meta"), size=math.prod(axes.get(axis, 1) for axis in GRID)), axes)
        self.device = device
        self.sent = 0.0

    def take_sent(self) -> float:
        """The bytes that this rank has sent since the last call."""
        sent = self.sent
        self.sent = 0.0
        return sent

    def _group(self, partition: Partition, communicator: int) -> Group:
        return _DryGroup(next(ranks for ranks in partition if self.world.rank in ranks), self)
