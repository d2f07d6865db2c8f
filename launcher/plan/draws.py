"""Noticing that a loss draws from torch's global generator or writes to a buffer, as each micro-batch then does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gacc.ops.torch_private import TorchDispatchMode, mutates_arguments


class Draws(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers = {id(buffer): (name, buffer) for name, buffer in model.named_buffers()}
        self.reason: str | None = None
        """Set at such a draw or write."""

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
        written = self._buffers.get(id(kwargs.get("out", args[0] if args else None)))
        if written is not None and mutates_arguments(func):
            self.reason = f"each forward changes {written[0]}"
        return func(*args, **kwargs)
