"""Asking a user's object what it can do, and reading its answers."""

import inspect
import math
from typing import Any, TypeGuard

from torch import nn

from gacc.launcher.errors import InputError
from gacc.launcher.task.protocol import Batch


def has_method(owner: Any, name: str) -> TypeGuard[Any]:
    """Whether `owner` has an optional method. An attribute of that name, such as `self.tokens`, does not count."""
    found = getattr(owner, name, None)
    return callable(found) and not isinstance(found, nn.Module)


def is_shipped(value: object) -> bool:
    """Whether an object's class is gacc's own. A user's subclass is not."""
    return type(value).__module__.startswith("gacc.")


def takes(owner: Any, name: str, arguments: int) -> bool:
    """Whether `owner` has a method that can be called with that many arguments."""
    try:
        return has_method(owner, name) and bool(inspect.signature(getattr(owner, name)).bind(*range(arguments)))
    except TypeError:
        return False


def has_batch_loss(task: Any) -> bool:
    """Whether a task has `encode` and `batch_loss` in place of `loss`."""
    return not has_method(task, "loss") and has_method(task, "batch_loss")


def forward_name(task: Any) -> str:
    """The name of the method that runs the model in training."""
    return "encode" if has_batch_loss(task) else "loss"


def packed_lengths(task: Any, batch: Batch) -> list[int] | None:
    """Each sample's tokens, if the task says that they lie one after another in the batch's only row."""
    lengths = task.packed_lengths(batch) if has_method(task, "packed_lengths") else None
    return None if lengths is None else [int(length) for length in lengths]


def as_number(value: Any, what: str) -> float:
    """A user's number, which may be NumPy's or a tensor of one element."""
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1 or not hasattr(value, "__float__"):
        raise InputError(f"{what} is {f'of shape {shape}' if shape else f'a {type(value).__name__}'}, not one number.")
    return float(value.item() if hasattr(value, "item") else value)


def pads(task: Any) -> bool:
    """Whether a task says that its `collate` pads to the longest sample."""
    return getattr(task, "pads", False) is True
