"""The ranks as a grid with named axes, and the process groups along them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch.distributed as dist

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.distributed.world import World

Axis = Literal["pipeline", "replica", "shard"]
"""The axes of the mesh.

- Ranks along `pipeline` run the stages of one model.
- Ranks along `replica` hold the same slice of different copies of the state.
- Ranks along `shard` hold one copy of the state between them.
"""
DATA: tuple[Axis, ...] = ("replica", "shard")
"""The data-parallel axes: along them ranks have the same parameters and different samples."""

Partition = list[list[int]]
"""All the ranks, divided into groups."""


class Mesh:
    """A grid of ranks. Every rank must ask for the same groups in the same order, since making one is a collective."""

    def __init__(self, world: World, axes: Mapping[Axis, int], in_order: bool = False) -> None:
        """Takes the axes' sizes, outermost first: ranks along the last are neighbours, and should exchange the most.

        With `in_order`, collectives run on the compute stream.
        """
        self.world = world
        self.axes = dict(axes)
        self._ranks = np.arange(world.size).reshape(list(axes.values()))
        self._in_order = in_order
        self._groups: dict[object, Group] = {}

    def size(self, *axes: Axis) -> int:
        return math.prod(self.axes[axis] for axis in axes)

    def group(self, *axes: Axis, communicator: int = 0) -> Group:
        """The ranks that differ from this one only along `axes`. Each `communicator` index is a separate channel."""
        return self._group(self.partition(*axes), communicator)

    def among(self, stages: Sequence[int]) -> Group:
        """The ranks of this pipeline that run `stages`. A rank of another stage is alone."""
        joined: Partition = []
        alone: Partition = []
        for ranks in self.partition("pipeline"):
            joined.append([ranks[pipeline_rank] for pipeline_rank in stages])
            alone += [[rank] for pipeline_rank, rank in enumerate(ranks) if pipeline_rank not in stages]
        return self._group(joined + alone, 0)

    def host(self) -> Group:
        """All the ranks, for tensors that are still on the CPU."""
        return Group(range(self.world.size), self.world.rank, self.world.host, in_order=True)

    def hosts(self, *axes: Axis) -> World:
        """The ranks along `axes` as a world of their own, for Python objects."""
        own = self.group(*axes)
        if own.size in (1, self.world.size):
            return replace(self.world, rank=own.rank, size=own.size)
        host: Any
        host, _ = dist.new_subgroups_by_enumeration(self.partition(*axes), self.world.timeout, "gloo")
        return replace(self.world, rank=own.rank, size=own.size, host=host)

    def partition(self, *axes: Axis) -> Partition:
        """The ranks of every group along `axes`."""
        chosen = [place for place, axis in enumerate(self.axes) if axis in axes]
        grid = np.moveaxis(self._ranks, chosen, range(-len(chosen), 0))
        partition: Partition = grid.reshape(-1, self.size(*axes)).tolist()
        return partition

    def _group(self, partition: Partition, communicator: int) -> Group:
        key = tuple(map(tuple, partition)), communicator
        if key not in self._groups:
            process_group: Any
            if len(partition) == self.world.size:
                process_group = None
            elif len(partition) == 1 and communicator == 0:
                process_group = dist.group.WORLD
            else:
                process_group, _ = dist.new_subgroups_by_enumeration(partition, timeout=self.world.timeout)
            own = next(ranks for ranks in partition if self.world.rank in ranks)
            self._groups[key] = Group(own, self.world.rank, process_group, self._in_order)
        return self._groups[key]
