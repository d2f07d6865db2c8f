"""Noticing that a loss draws from torch's global generator, whose numbers change with the micro-batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gacc.ops.torch_private import TorchDispatchMode


class Draws(TorchDispatchMode):
    reason: str | None = None
    """Set at the first such draw."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # Attention has the tag with or without dropout. The model's dropout sites tell which.
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in str(func)
        if is_random and kwargs.get("generator") is None:
            self.reason = "the loss draws random numbers that do not depend on the sample alone"
        return func(*args, **kwargs)
