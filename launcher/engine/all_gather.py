"""Updated weights on their way to the other ranks, while the next forward runs.

While a bucket travels, its parameters have a subclass that waits for it at the first touch and then
puts the ordinary class back. So no read is stale, whichever module or method makes it, and a weight
that has arrived costs nothing.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group, Pending
from gacc.launcher.distributed.world import World


class _InFlight(nn.Parameter):
    arrive: ClassVar[Callable[[], None]]

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for kind in types:
            if issubclass(kind, _InFlight):
                kind.arrive()
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        type(self).arrive()  # First, or the copy would have this class.
        return copy.deepcopy(self, memo)


class AllGathers:
    def __init__(
        self,
        world: World,
        groups: Sequence[Group],
        flats: Sequence[Tensor],
        parameters: Sequence[Sequence[nn.Parameter]],
        overlap: bool,
    ) -> None:
        self._world = world
        self._groups = groups
        self._flats = flats
        self._parameters = parameters
        self._bucket_of = {id(p): index for index, members in enumerate(parameters) for p in members}
        self._overlap = overlap
        self._classes = [
            type("Parameter", (_InFlight,), {"arrive": functools.partial(self._read, index)})
            for index in range(len(flats))
        ]
        self._pending: dict[int, Pending] = {}
        self._order = list(reversed(range(len(flats))))
        self._order_known = not any(world.gather(overlap))
        self._seen: dict[int, None] = {}

    def wait_before(self, module: nn.Module, parameters: Iterable[Tensor]) -> None:
        """Makes a module wait for `parameters`, for compiled blocks and C++ extensions, whose reads go unseen."""
        indices = sorted({self._bucket_of[id(p)] for p in parameters if id(p) in self._bucket_of})

        def wait(*_: object) -> None:
            for index in reversed(indices):
                self._read(index)

        if indices:
            module.register_forward_pre_hook(torch.compiler.disable(wait), prepend=True)

    def start(self) -> None:
        if not self._order_known:
            seen = self._world.gather(list(self._seen))
            self._order = list(dict.fromkeys([*seen[self._groups[0].ranks[0]], *self._order]))
            self._order_known = any(seen)
        for turn, index in enumerate(self._order):
            self._watch(index, self._groups[turn % len(self._groups)].all_gather(self._flats[index]))
        if not self._overlap:
            self.wait()
        elif not self._order_known:  # The parameters stay watched, so that a forward shows the order of its reads.
            for pending in self._pending.values():
                pending.wait()

    def wait(self) -> None:
        for index in list(self._pending):
            self._arrive(index)

    def _watch(self, index: int, pending: Pending) -> None:
        self._pending[index] = pending
        if self._overlap:
            for parameter in self._parameters[index]:
                parameter.__class__ = self._classes[index]

    def _read(self, index: int) -> None:
        if index in self._pending:
            self._seen[index] = None
            self._arrive(index)

    def _arrive(self, index: int) -> None:
        self._pending.pop(index).wait()
        if self._overlap:
            for parameter in self._parameters[index]:
                parameter.__class__ = nn.Parameter
