"""Keeping a call out of a compiled graph."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

T = TypeVar("T")


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """Use it where `function` is called. As a decorator, `torch.compiler.disable` would slow every import."""
    return cast(Callable[..., T], torch.compiler.disable(function)) if torch.compiler.is_compiling() else function
