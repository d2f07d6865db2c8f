"""Sparing gacc's own layers a function mode that has nothing to find in them.

A mode costs the host microseconds for each torch call, even the read of a tensor's dtype, and a layer makes dozens.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

P = ParamSpec("P")
T = TypeVar("T")


class SkippableMode(TorchFunctionMode):
    """A mode that need not see inside an `unwatched` function."""


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not isinstance(_get_current_function_mode(), SkippableMode):
            return function(*args, **kwargs)
        with _pop_mode_temporarily():
            return function(*args, **kwargs)

    return call
