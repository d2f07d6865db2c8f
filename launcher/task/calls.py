"""Asking a user's object what it can do, and reading its answers."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeGuard

from torch import nn

from gacc.launcher.errors import InputError


def has_method(owner: Any, name: str) -> TypeGuard[Any]:
    """Whether `owner` has an optional method. An attribute of that name, such as `self.tokens`, does not count."""
    found = getattr(owner, name, None)
    return callable(found) and not isinstance(found, nn.Module)


def takes(owner: Any, name: str, arguments: int) -> bool:
    """Whether `owner` has a method that can be called with that many arguments."""
    if not has_method(owner, name):
        return False
    try:
        inspect.signature(getattr(owner, name)).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # A built-in, such as `max`, may not say what it takes.
        return True
    return True


def required_arguments(method: Callable[..., object]) -> int:
    """The number of a bound method's arguments that have no default."""
    parameters = inspect.signature(method).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)


def has_batch_loss(task: object) -> bool:
    """Whether a task has `encode` and `batch_loss` in place of `loss`."""
    return not has_method(task, "loss") and has_method(task, "batch_loss")


def forward_name(task: object) -> str:
    """The name of the method that runs the model in training."""
    return "encode" if has_batch_loss(task) else "loss"


def as_number(value: Any, what: str) -> float:
    """A user's number, which may be NumPy's or a tensor of one element."""
    shape = tuple(getattr(value, "shape", ()))
    if math.prod(shape) != 1 or not hasattr(value, "__float__"):
        found = f"of shape {shape}" if shape else f"a {type(value).__name__}"
        raise InputError(f"{what} is {found}, not one number.")
    return float(value.item() if hasattr(value, "item") else value)
