"""Putting back the state that a task and its modules keep, after a forward that is no part of the run."""

import contextlib
import random
from collections import deque
from collections.abc import Iterable, Iterator
from types import NoneType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gacc.launcher.task import has_method

_GENERATORS = (random.Random, torch.Generator, np.random.Generator, np.random.RandomState)
_CONTAINERS = (list, tuple, set, dict, deque)
_PLAIN = (NoneType, int, float, str, Tensor, np.ndarray, np.generic, *_GENERATORS, *_CONTAINERS)
_MOST_ITEMS = 10_000
_MOST_ELEMENTS = 1 << 24
"""A longer container, or a larger tensor, is taken for data that no forward changes, and is not copied."""
_DEPTH = 2
_MOST_SEARCHED = 16
"""State is looked for this deep in a task's helpers and containers, and among no more items than this."""


@contextlib.contextmanager
def restoring(task: object, model: nn.Module, stage_module: nn.Module | None = None) -> Iterator[None]:
    """Undoes changes to attributes, such as a count of calls, to buffers and to generators, but not to weights."""
    with contextlib.ExitStack() as stack:
        for owner in _stateful_objects(task, model, stage_module):
            is_layer = isinstance(owner, nn.Module) and owner is not task
            _restore_attributes_afterwards(stack, owner, depth=0 if is_layer else _DEPTH)
            if isinstance(owner, nn.Module):
                for buffer in owner.buffers(recurse=False):
                    _restore_afterwards(stack, buffer, depth=0)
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


def _restore_attributes_afterwards(stack: contextlib.ExitStack, owner: object, depth: int) -> None:
    """Has `stack` put back an object's attributes, and their state. A module's children are in such an attribute."""
    attributes = getattr(owner, "__dict__", {})
    stack.callback(_refill, attributes, dict(attributes))
    for value in attributes.values():
        _restore_afterwards(stack, value, depth)


def _restore_afterwards(stack: contextlib.ExitStack, value: object, depth: int) -> None:
    """Has `stack` put back a value that can change in place, and what it holds, `depth` levels further down."""
    if isinstance(value, Tensor):
        if _is_small_tensor(value):
            stack.callback(_rewrite, value, value.detach().clone())
    elif type(value) is np.ndarray:
        if value.flags.writeable and value.dtype.kind in "biufc" and value.size <= _MOST_ELEMENTS:
            stack.callback(_rewrite_array, value, value.copy())
    elif type(value) in _GENERATORS:
        _restore_generator_afterwards(stack, value)
    elif isinstance(value, _CONTAINERS):
        _restore_container_afterwards(stack, value, depth)
    elif depth > 0 and _is_plain_helper(value):
        _restore_attributes_afterwards(stack, value, depth - 1)


def _restore_generator_afterwards(stack: contextlib.ExitStack, generator: Any) -> None:
    if isinstance(generator, random.Random):
        stack.callback(generator.setstate, generator.getstate())
    elif isinstance(generator, np.random.Generator):
        stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif isinstance(generator, np.random.RandomState):
        stack.callback(generator.set_state, generator.get_state(legacy=False))
    else:
        stack.callback(generator.set_state, generator.get_state())


def _restore_container_afterwards(stack: contextlib.ExitStack, container: Any, depth: int) -> None:
    if len(container) > _MOST_ITEMS:
        return
    items = list(container.values() if isinstance(container, dict) else container)
    if isinstance(container, dict):
        stack.callback(_refill, container, dict(container))
    elif not isinstance(container, tuple):
        stack.callback(_refill, container, items)
    if depth > 0 and len(items) <= _MOST_SEARCHED:
        for item in items:
            _restore_afterwards(stack, item, depth - 1)


def _is_plain_helper(value: object) -> bool:
    """Whether an object holds only plain values, as a warm-up's counter does.

    One with a file, a lock or a thread cannot safely be put back, and an iterable is taken for data.
    """
    if isinstance(value, Iterable | type) or not hasattr(value, "__dict__"):
        return False
    return all(isinstance(each, _PLAIN) for each in vars(value).values())


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) == _identities(contents):
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def _identities(container: Any) -> list[int]:
    """The `id` of all that a container holds. `==` would not do, since that of a tensor gives no bool."""
    if isinstance(container, dict):
        return [*map(id, container), *map(id, container.values())]
    return list(map(id, container))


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


def _rewrite_array(array: NDArray[Any], values: NDArray[Any]) -> None:
    if array.shape == values.shape and not np.array_equal(array, values):
        np.copyto(array, values)
