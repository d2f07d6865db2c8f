"""The class that a parameter has at stage 3 while a rank holds only its shard of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METADATA = {
    "size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_contiguous", "get_device",
    "untyped_storage", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__",
    "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor",
}  # fmt: skip


def reads_values(func: Any) -> bool:
    """Whether a torch function may read a tensor's values, and not only such things as its shape."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "data") in _VIEWS
    return name not in _METADATA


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
