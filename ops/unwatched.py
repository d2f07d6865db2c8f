"""Running gacc's own layers outside a function mode that has nothing to intercept in them.

A mode costs the host microseconds for each torch call, even the read of a tensor's dtype, and a layer makes dozens.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from gacc.ops.torch_private import current_function_mode

P = ParamSpec("P")
T = TypeVar("T")


class SkippableMode(TorchFunctionMode):
    """A mode that need not see inside an `unwatched` function."""


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function leave the innermost mode while it runs, if that is a `SkippableMode`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        mode = None if torch.compiler.is_compiling() else current_function_mode()
        if not isinstance(mode, SkippableMode):
            return function(*args, **kwargs)
        context: AbstractContextManager[object] = mode
        context.__exit__(None, None, None)
        try:
            return function(*args, **kwargs)
        finally:
            context.__enter__()

    return call
