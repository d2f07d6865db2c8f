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
    """Every rank must ask for the same groups in the same order, since making one is a collective."""

    def __init__(self, world: World, group_size: int, in_order: bool = False) -> None:
        self.world = world
        self.group_size = group_size
        self._in_order = in_order
        self._groups: dict[tuple[Partition, int], Group] = {}
        self._data = _runs(range(world.size), world.size)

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
