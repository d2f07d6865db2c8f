"""Giving the program that called `train` its objects back as they were, without the engine's hooks and shards."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from gacc.launcher.model.meta import replace_data
from gacc.launcher.task import is_shipped

_debts: ContextVar[contextlib.ExitStack | None] = ContextVar("debts", default=None)


@contextlib.contextmanager
def returning() -> Iterator[None]:
    """Restores, at its end, what was noted meanwhile."""
    with contextlib.ExitStack() as stack:
        stack.callback(_debts.reset, _debts.set(stack))
        yield


def afterwards(restore: Callable[..., object], *arguments: Any) -> None:
    """Has `returning` make a call at its end. Outside it, nothing needs restoring."""
    if (stack := _debts.get()) is not None:
        stack.callback(restore, *arguments)


def model_of(task: Any) -> Any:
    """The task's `model()`. One that it keeps, or that has parameters from before the call, is noted for restoring."""
    if _debts.get() is None or is_shipped(task):
        return task.model()
    made: set[int] = set()
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: made.add(id(new))):
        model = task.model()
    is_kept = any(value is model for value in getattr(task, "__dict__", {}).values())
    if isinstance(model, nn.Module) and (is_kept or not made.issuperset(map(id, model.parameters()))):
        for module in model.modules():
            held = {name: copy.copy(x) if isinstance(x, dict | list | set) else x for name, x in vars(module).items()}
            afterwards(_restore_module, module, type(module), held)
        for tensor in (*model.parameters(), *model.buffers()):
            hooks = set(tensor._post_accumulate_grad_hooks or ())
            afterwards(_restore_tensor, tensor, type(tensor), tensor.detach().clone(), tensor.requires_grad, hooks)
    return model


def _restore_module(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    vars(module).clear()
    vars(module).update(attributes)


def _restore_tensor(tensor: Tensor, kind: type, values: Tensor, requires_grad: bool, hooks: set[int]) -> None:
    tensor.__class__, tensor.grad = kind, None
    replace_data(tensor, values)
    tensor.requires_grad_(requires_grad)
    for key in set(present := tensor._post_accumulate_grad_hooks or {}) - hooks:
        del present[key]
