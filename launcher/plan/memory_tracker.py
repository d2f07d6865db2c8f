"""Counting the bytes that tensors would take, as they are made and dropped."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, strided

from gacc.ops.torch_private import TorchDispatchMode


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor) and value.layout == strided:  # A sparse one has no storage of its own.
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class MemoryTracker(TorchDispatchMode):
    """Counts the live bytes of meta and fake tensors, except those made before it was entered, and their views."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = 0
        self._peak = 0

    def take_peak(self) -> int:
        """The most that was live since the last call."""
        peak = self._peak
        self._peak = self.live
        return peak

    def _release(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = list(_tensors([result]))
        if outputs:
            self._count(_tensors([*args, *kwargs.values()]), outputs)
        return result

    def _count(self, inputs: Iterable[Tensor], outputs: Sequence[Tensor]) -> None:
        """Counts each storage that an op has made, until it is freed."""
        known = {tensor.untyped_storage() for tensor in inputs}
        for storage in {tensor.untyped_storage() for tensor in outputs} - known:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self._peak = max(self._peak, self.live)
