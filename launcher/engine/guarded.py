"""Parameters that fetch their values when they are read.

A parameter has the class `GuardedParameter` only while its values are not all here: at stages 1 and 2 while the updated
weights travel, and at stage 3 while this rank holds only a shard. The first read fetches the values and puts the
ordinary class back. So no read is stale, whichever code makes it, and a weight that is present costs nothing.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch import Tensor, nn

from gacc.launcher.model.metadata import reads_values
from gacc.ops.torch_private import without_subclass_overrides


@dataclass(eq=False)
class Guard:
    """Intercepts the reads of one bucket's parameters."""

    parameters: Sequence[nn.Parameter]
    before_read: Callable[[], None]
    """Fetches the bucket's values. It must end in `lift`."""
    after_read: Callable[[object], None] | None = None
    """Gets the result of the read, which may be a view of the bucket."""
    shards: Mapping[int, tuple[int, Tensor]] | None = None
    """At stage 3, by a parameter's `id`: the offset and the values of this rank's slice of it."""

    def engage(self) -> None:
        for parameter in self.parameters:
            vars(parameter)["guard"] = self
            parameter.__class__ = GuardedParameter

    def lift(self) -> None:
        for parameter in self.parameters:
            parameter.__class__ = nn.Parameter
            vars(parameter).pop("guard", None)


class GuardedParameter(nn.Parameter):
    guard: Guard

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        guards: list[Guard] = []
        _find_guards([*args, *kwargs.values()], guards)
        # Asking for a shape must not start a gather, which is a collective. Waiting for one that has started is safe.
        if all(guard.shards is not None for guard in guards) and not reads_values(func):
            with without_subclass_overrides():
                return func(*args, **kwargs)
        for guard in guards:
            if guard.shards is None or reads_values(func):
                guard.before_read()
        result = func(*args, **kwargs)
        for guard in guards:
            if guard.after_read is not None:
                guard.after_read(result)
        return result

    # Both fetch the values first, or the copy would get this class and its guard.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.guard.before_read()
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.guard.before_read()
        return self.__reduce_ex__(protocol)


def _find_guards(arguments: Iterable[object], found: list[Guard]) -> None:
    """Adds the guards of the parameters among a call's arguments, in their order and once each."""
    for argument in arguments:
        if isinstance(argument, GuardedParameter):
            if argument.guard not in found:
                found.append(argument.guard)
        elif isinstance(argument, list | tuple):
            _find_guards(argument, found)
        elif isinstance(argument, dict):
            _find_guards(argument.values(), found)
