"""Stages 1 and 2: sending the updated weights to the other ranks while the next forward runs.

While a bucket travels, a `Guard` makes the first read of its parameters wait for it. The buckets are sent in the order
in which a forward reads them, which is learnt from the first forward after an update.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Pending
from gacc.launcher.distributed.mesh import GroupsBySplit
from gacc.launcher.distributed.world import World
from gacc.launcher.engine.guarded import Guard
from gacc.ops.layout import Bucket


class AllGathers:
    def __init__(
        self,
        world: World,
        groups: GroupsBySplit,
        buckets: Sequence[Bucket],
        flats: Sequence[Tensor],
        parameters: Sequence[Sequence[nn.Parameter]],
        overlap: bool,
    ) -> None:
        """`flats` and `parameters` have an entry for each bucket. The gathers take turns on `groups`."""
        self._world = world
        self._groups = groups
        self._buckets = buckets
        self._flats = flats
        self._overlap = overlap
        self._guards: list[Guard] = []
        self._bucket_of: dict[int, int] = {}
        for index, members in enumerate(parameters):
            self._guards.append(Guard(members, functools.partial(self._before_read, index)))
            self._bucket_of.update(dict.fromkeys(map(id, members), index))
        self._pending: dict[int, Pending] = {}
        self._order = list(reversed(range(len(flats))))  # Buckets are numbered in backward's order.
        self._is_order_known = not any(world.gather(overlap))
        self._read_order: dict[int, None] = {}
        """The buckets that have been read, as an ordered set."""

    def wait_before(self, module: nn.Module, parameters: Iterable[Tensor]) -> None:
        """Makes a module wait for `parameters`. Reads by compiled blocks and C++ extensions are not intercepted."""
        buckets = {self._bucket_of[id(p)] for p in parameters if id(p) in self._bucket_of}
        in_forward_order = sorted(buckets, reverse=True)

        def wait(*_: object) -> None:
            for index in in_forward_order:
                self._before_read(index)

        if buckets:
            module.register_forward_pre_hook(torch.compiler.disable(wait), prepend=True)

    def start(self) -> None:
        if not self._is_order_known:
            self._learn_order()
        for turn, index in enumerate(self._order):
            group = self._groups.of(self._buckets[index].split, turn)
            self._pending[index] = group.all_gather(self._flats[index])
            if self._overlap:
                self._guards[index].engage()
        if not self._overlap:
            self.wait()
        elif not self._is_order_known:
            # The guards stay, so that the next forward shows the order of its reads.
            for pending in self._pending.values():
                pending.wait()

    def wait(self) -> None:
        for index in list(self._pending):
            self._wait_for(index)

    def _learn_order(self) -> None:
        """Takes the order in which the group's first rank has read the buckets. Those that it has not read go last."""
        orders = self._world.gather(list(self._read_order))
        first_rank = self._groups.of(None).ranks[0]
        self._order = list(dict.fromkeys([*orders[first_rank], *self._order]))
        self._is_order_known = any(orders)

    def _before_read(self, index: int) -> None:
        if index in self._pending:
            self._read_order[index] = None
            self._wait_for(index)

    def _wait_for(self, index: int) -> None:
        self._pending.pop(index).wait()
        if self._overlap:
            self._guards[index].lift()
