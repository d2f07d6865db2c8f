"""Which ranks talk to which."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from gacc.launcher.cluster.collectives import Group
from gacc.launcher.cluster.world import World

Partition = tuple[tuple[int, ...], ...]


def _runs(ranks: Sequence[int], length: int) -> Partition:
    return tuple(tuple(ranks[start : start + length]) for start in range(0, len(ranks), length))


class Mesh:
    """Pipeline stages x data-parallel ranks. A stage's ranks are neighbours, since they exchange the most.

    Every rank must ask for the same groups in the same order: making one is a collective.
    """

    def __init__(self, world: World, group_size: int, in_order: bool = False, stages: int = 1) -> None:
        self.world = world
        self.group_size = group_size
        self._in_order = in_order
        self._groups: dict[tuple[Partition, int], Group] = {}
        self._data = _runs(range(world.size), world.size // stages)

    def everyone(self) -> Group:
        return self._group(_runs(range(self.world.size), self.world.size), 0)

    def data(self, lane: int = 0) -> Group:
        """The ranks that hold the same parameters and different samples. Each lane is its own communicator."""
        return self._group(self._data, lane)

    def inside(self, lane: int = 0) -> Group:
        """The neighbours that share one copy of the state."""
        return self._group(_runs(range(self.world.size), self.group_size), lane)

    def across(self, lane: int = 0) -> Group:
        """The ranks that hold the same slice, one from each copy."""
        step = self.group_size
        return self._group(tuple(ranks[start::step] for ranks in self._data for start in range(step)), lane)

    def pipe(self) -> Group:
        """One rank of each pipeline stage, all with the same samples."""
        return self.among(range(len(self._data)))

    def among(self, stages: Sequence[int]) -> Group:
        """The ranks of this pipeline that run those stages. A rank of another stage is alone."""
        joined = tuple(zip(*(self._data[stage] for stage in stages), strict=True))
        rest = tuple((rank,) for stage, ranks in enumerate(self._data) if stage not in stages for rank in ranks)
        return self._group(joined + rest, 0)

    def host(self) -> Group:
        """All the ranks, for tensors that are still on the CPU."""
        return Group(range(self.world.size), self.world.rank, self.world.host, in_order=True)

    def alone(self) -> Group:
        return self._group(_runs(range(self.world.size), 1), 0)

    def _group(self, partition: Partition, lane: int) -> Group:
        if (partition, lane) not in self._groups:
            mine = next(ranks for ranks in partition if self.world.rank in ranks)
            process_group: Any
            if all(len(ranks) == 1 for ranks in partition):
                process_group = None
            elif len(partition) == 1 and lane == 0:
                process_group = dist.group.WORLD
            else:
                process_group, _ = dist.new_subgroups_by_enumeration(
                    [list(ranks) for ranks in partition], timeout=self.world.timeout
                )
            self._groups[partition, lane] = Group(mine, self.world.rank, process_group, self._in_order)
        return self._groups[partition, lane]
