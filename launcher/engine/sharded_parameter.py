"""The class that a parameter has at stage 3 while a rank holds only its shard of it."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gacc.launcher.model.metadata import reads_values


class ShardedParameter(nn.Parameter):
    """A parameter with its whole shape and no memory. A read gathers it, which gives it back the ordinary class.

    Each bucket has a subclass.
    """

    on_read: ClassVar[Callable[[], None]]
    on_result: ClassVar[Callable[[object], None]]
    """Gets what that read returned, which may be a view."""
    parts: ClassVar[Mapping[int, tuple[int, Tensor]]]
    """By a parameter's `id`, the offset and the values of this rank's run of it."""

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not reads_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        for kind in types:
            if issubclass(kind, ShardedParameter):
                kind.on_read()
        cls.on_result(result := func(*args, **(kwargs or {})))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        type(self).on_read()  # First, or the copy would have this class.
        return copy.deepcopy(self, memo)
