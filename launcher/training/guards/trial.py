"""Running a task's code for a guard, in a way that the run does not notice.

The global generators need no restoring: the run seeds them before each thing that may draw.
"""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gacc.launcher.assembly.job import Job
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.model.modes import evaluating
from gacc.launcher.task import has_method
from gacc.ops.torch_private import is_compiler_loaded

_GENERATORS = (random.Random, torch.Generator, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 10_000
_MOST_ELEMENTS = 1 << 24
"""A longer container, or a larger tensor, is taken for data that no forward changes, and is not copied."""
MOST_SAMPLES = 4


def size(job: Job, loader: BatchLoader) -> int:
    """The samples that a trial may take twice over: a few, and no more than fit in a micro-batch if that has two."""
    if job.config.accumulation.micro_tokens:  # The limit may leave room for no more.
        return 1
    micro_batch = loader.split(loader.batch_size)[0][0]
    return min(max(micro_batch // 2, 1), MOST_SAMPLES)


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    """Encloses a trial: in eval mode, with no gradients, and with the task's and the modules' state put back after."""
    job.state.engine.wait()  # An attribute may be a view of a weight, which must not be copied while it travels.
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(evaluating(job.root))
        if is_compiler_loaded():  # A trial's shapes are not worth a compilation, and would make the run's own dynamic.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for owner in _stateful_objects(job.root.task, job.root.model, job.root.stage):
            _restore_attributes_afterwards(stack, owner)
            _restore_tensors_afterwards(stack, owner)
        yield


def _stateful_objects(task: object, model: nn.Module, stage_module: nn.Module | None) -> list[object]:
    """Where a loss may keep state: the task, the modules, and any part of the task with a `loss`, like an objective."""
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
            attributes[name] = copy.deepcopy(value)  # The trial draws from a copy.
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
            stack.callback(_rewrite, value, value.clone())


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
        tensor.copy_(values)
