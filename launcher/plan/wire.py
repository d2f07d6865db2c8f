"""A mesh whose collectives send nothing, and count what they would."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from gacc.launcher.cluster.collectives import Group, Pending
from gacc.launcher.cluster.mesh import Mesh, Partition
from gacc.launcher.cluster.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class _DryWorld(World):
    def gather(self, value: T) -> list[T]:
        return [value]


class _DryGroup(Group):
    def __init__(self, ranks: Sequence[int], mesh: "DryMesh") -> None:
        super().__init__(ranks, mesh.world.rank, None, in_order=False)
        self._mesh = mesh

    def _send(self, size: int) -> Pending:
        """All of a buffer but this rank's slice."""
        self._mesh.sent += size * (self.size - 1) / self.size
        return Pending()

    def all_reduce(self, tensor: Tensor) -> Pending:
        return self._send(2 * tensor.nbytes)

    def all_gather(self, flat: Tensor) -> Pending:
        return self._send(flat.nbytes)

    def reduce_scatter(self, flat: Tensor) -> Pending:
        self._send(flat.nbytes)
        return Pending(holds=flat.new_empty(self.size - 1, len(flat) // self.size) if self._mesh.gloo else None)


class DryMesh(Mesh):
    """The first rank's view. Every rank of a pipeline stage sends as much, and none holds more."""

    def __init__(self, ranks: int, group_size: int, stages: int, device: str) -> None:
        super().__init__(_DryWorld(torch.device("meta"), size=ranks), group_size, stages=stages)
        self.gloo = device == "cpu"
        """Its reduce-scatter receives into a buffer of its own; NCCL's is in place."""
        self.sent = 0.0

    def take_sent(self) -> float:
        sent, self.sent = self.sent, 0.0
        return sent

    def _group(self, partition: Partition, lane: int) -> Group:
        return _DryGroup(next(ranks for ranks in partition if self.world.rank in ranks), self)
