"""Putting back the state that a task and its modules keep, after a forward that is no part of the run."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gacc.launcher.task import has_method

_GENERATORS = (random.Random, torch.Generator, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 10_000
_MOST_ELEMENTS = 1 << 24
"""A longer container, or a larger tensor, is taken for data that no forward changes, and is not copied."""


@contextlib.contextmanager
def restoring(task: object, model: nn.Module, stage_module: nn.Module | None = None) -> Iterator[None]:
    """Undoes changes to attributes, such as a count of calls, to buffers and to generators, but not to weights."""
    with contextlib.ExitStack() as stack:
        for owner in _stateful_objects(task, model, stage_module):
            _restore_attributes_afterwards(stack, owner)
            _restore_tensors_afterwards(stack, owner)
        yield


def _stateful_objects(task: object, model: nn.Module, stage_module: nn.Module | None) -> list[object]:
    """Where a loss may keep state: the task, the modules, and a part that has a `loss`, like an objective."""
    found: dict[int, object] = {id(task): task}
    for part in (task, model, stage_module, *getattr(task, "__dict__", {}).values()):
        if isinstance(part, nn.Module):
            found |= {id(module): module for module in part.modules()}
        elif has_method(type(part), "loss"):
            found[id(part)] = part
    return list(found.values())


def _restore_attributes_afterwards(stack: contextlib.ExitStack, owner: object) -> None:
    """Has `stack` put back an object's attributes, and the contents of those that are containers.

    A module's buffers and children are in such containers.
    """
    attributes = getattr(owner, "__dict__", {})
    stack.callback(_refill, attributes, dict(attributes))
    for name, value in list(attributes.items()):
        if type(value) in _GENERATORS:
            attributes[name] = copy.deepcopy(value)  # The forward draws from a copy.
        elif isinstance(value, list | set | dict) and len(value) <= _MOST_ITEMS:
            contents = dict(value) if isinstance(value, dict) else list(value)
            stack.callback(_refill, value, contents)


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) == _identities(contents):
        return
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _identities(container: Any) -> list[int]:
    """The `id` of all that a container holds. `==` would not do, since that of a tensor gives no bool."""
    if isinstance(container, dict):
        return [*map(id, container), *map(id, container.values())]
    return list(map(id, container))


def _restore_tensors_afterwards(stack: contextlib.ExitStack, owner: object) -> None:
    """Has `stack` put back the values of an object's buffers, and of the tensors among its attributes."""
    values = list(getattr(owner, "__dict__", {}).values())
    if isinstance(owner, nn.Module):
        values.extend(owner.buffers(recurse=False))
    for value in values:
        if _is_small_tensor(value):
            stack.callback(_rewrite, value, value.detach().clone())


def _is_small_tensor(value: object) -> bool:
    """Whether a value is a plain tensor that is worth copying. A parameter is not one."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    if value.is_meta or value.is_nested or value.is_inference():
        return False
    has_memory = value.untyped_storage().nbytes() > 0  # A view of a weight that stage 3 has freed has none.
    return has_memory and value.numel() <= _MOST_ELEMENTS


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    if _is_small_tensor(tensor) and tensor.shape == values.shape and not torch.equal(tensor, values):
        tensor.detach().copy_(values)
