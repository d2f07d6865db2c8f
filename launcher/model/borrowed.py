"""Keeping the engine's hooks and shards out of a module that belongs to the program which called `train`."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


def build_or_copy(task: Any, build: Callable[[], Any]) -> Any:
    """What `build` returns, or a copy if that has parameters from before the call. The task's attributes follow it."""
    made: set[int] = set()
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: made.add(id(new))):
        model = build()
    if not isinstance(model, nn.Module) or all(id(p) in made for p in model.parameters()):
        return model
    copies: dict[int, Any] = {}
    model = copy.deepcopy(model, copies)
    getattr(task, "__dict__", {}).update({name: copies[id(x)] for name, x in _modules(task).items() if id(x) in copies})
    return model


@contextlib.contextmanager
def returned(task: Any) -> Iterator[None]:
    """Gives a task its own modules back afterwards."""
    before = _modules(task)
    try:
        yield
    finally:
        getattr(task, "__dict__", {}).update(before)


def _modules(task: Any) -> dict[str, Any]:
    return {name: x for name, x in getattr(task, "__dict__", {}).items() if isinstance(x, nn.Module | nn.Parameter)}
