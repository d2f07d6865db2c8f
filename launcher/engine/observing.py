"""Seeing the torch calls of a trial forward, without changing them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode


class Observing(TorchFunctionMode):
    """Calls `observe(function, args, kwargs)` before each torch function."""

    def __init__(self, observe: Callable[[Any, Sequence[Any], Mapping[str, Any]], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self._observe(func, args, kwargs)
        return func(*args, **kwargs)
