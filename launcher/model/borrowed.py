"""Giving the program that called `train` its objects back as they were, without the engine's hooks and shards."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from gacc.launcher.model.meta import replace_data
from gacc.launcher.task import Task
from gacc.ops.torch_private import accumulation_hooks

_cleanups: ContextVar[contextlib.ExitStack | None] = ContextVar("cleanups", default=None)


@contextlib.contextmanager
def returning() -> Iterator[None]:
    """Makes, at its end, the calls that were given to `afterwards` meanwhile."""
    with contextlib.ExitStack() as stack:
        token = _cleanups.set(stack)
        stack.callback(_cleanups.reset, token)
        yield


def afterwards(restore: Callable[..., object], *arguments: Any) -> None:
    """Has `returning` make a call at its end. Outside it, nothing needs restoring."""
    stack = _cleanups.get()
    if stack is not None:
        stack.callback(restore, *arguments)


def model_of(task: Task) -> Any:
    """The task's `model()`. It is restored afterwards if the task keeps it, or if it has parameters from before."""
    if _cleanups.get() is None:
        return task.model()
    new_ids: set[int] = set()

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        new_ids.add(id(parameter))

    with nn.modules.module.register_module_parameter_registration_hook(note):
        model: Any = task.model()
    if not isinstance(model, nn.Module):
        return model
    is_kept = any(value is model for value in getattr(task, "__dict__", {}).values())
    has_old_parameters = any(id(parameter) not in new_ids for parameter in model.parameters())
    if is_kept or has_old_parameters:
        _restore_afterwards(model)
    return model


def _copied_attributes(owner: object) -> dict[str, Any]:
    """An object's attributes, with a shallow copy of each dict, list and set among them."""
    attributes = vars(owner).items()
    return {name: copy.copy(value) if isinstance(value, dict | list | set) else value for name, value in attributes}


def _restore_afterwards(model: nn.Module) -> None:
    for module in model.modules():
        afterwards(_restore_module, module, type(module), _copied_attributes(module))
    for tensor in (*model.parameters(), *model.buffers()):
        hooks = set(accumulation_hooks(tensor))
        afterwards(_restore_attributes, tensor, _copied_attributes(tensor))  # The engine's guard is an attribute.
        afterwards(_restore_tensor, tensor, type(tensor), tensor.detach().clone(), tensor.requires_grad, hooks)


def _restore_module(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    _restore_attributes(module, attributes)


def _restore_attributes(owner: object, attributes: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(attributes)


def _restore_tensor(tensor: Tensor, kind: type, values: Tensor, requires_grad: bool, hooks: set[int]) -> None:
    tensor.__class__ = kind
    tensor.grad = None
    replace_data(tensor, values)
    tensor.requires_grad_(requires_grad)
    present = accumulation_hooks(tensor)
    for key in set(present) - hooks:
        del present[key]
