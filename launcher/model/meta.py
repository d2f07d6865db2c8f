"""Building a model whose parameters have shapes and no memory, so that no rank ever holds all of them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gacc.launcher.model.first_weights import FirstWeights, Initialise, WeightSource
from gacc.launcher.task import has_method

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_deferring = ContextVar("deferring", default=False)


def defers(task: Any) -> bool:
    """Whether a task has opted in to a meta build, by having `initialise(name, shape)`.

    A subclass of a shipped task with its own `model`, `loss` or `metrics` may rely on whole weights, so it must opt in
    itself.
    """
    owners = {name: _owner(task, name) for name in ("initialise", "model", "loss", "metrics")}
    if owners["initialise"] is None or not has_method(task, "initialise"):
        return False
    shipped = {name for name, owner in owners.items() if owner and owner.__module__.startswith("gacc.")}
    takes = inspect.signature(task.initialise).parameters.values()
    return sum(each.default is each.empty for each in takes) == 2 and ("initialise" not in shipped or len(shipped) == 4)


def _owner(task: Any, method: str) -> type | None:
    return next((kind for kind in type(task).__mro__ if method in vars(kind)), None)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if _deferring.get() and not parameter.is_meta and not nn.parameter.is_lazy(parameter):
        replace_data(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def replace_data(parameter: Tensor, data: Tensor) -> None:
    """Sets `parameter.data`, also to or from the meta device. References to it and its hooks stay good."""
    if parameter.is_meta == data.is_meta:
        parameter.data = data
        return
    new = nn.Parameter(data.data, parameter.requires_grad)  # Like the setter, it shares no version counter.
    new._backward_hooks = parameter._backward_hooks
    if parameter._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(parameter, new)
    vars(parameter).update(vars(new))  # A fake tensor keeps its device there.


@contextlib.contextmanager
def deferring(enabled: bool = True) -> Iterator[None]:
    """Moves each parameter to the meta device as its module registers it, which is before it is initialised.

    Unlike `torch.device("meta")` it leaves buffers their values, such as rotary tables, which no file holds.
    """
    token = _deferring.set(enabled)
    try:
        with nn.modules.module.register_module_parameter_registration_hook(_to_meta):
            yield
    finally:
        _deferring.reset(token)


def build(make: Callable[[], ModuleT], initialise: Initialise) -> ModuleT:
    """The `model()` of a shipped task: on the meta device under `deferring`, and else whole, with its first weights."""
    with deferring():
        model = make()
    return model if _deferring.get() else materialise(model, FirstWeights(initialise, model, torch.initial_seed()))


def materialise(model: ModuleT, source: WeightSource, prefix: str = "") -> ModuleT:
    """Gives every meta parameter CPU memory and its first values. `prefix` is the name of `model` in a larger one."""
    for name, parameter in model.named_parameters(prefix):
        if parameter.is_meta:
            source.fill(name, 0, values := torch.empty(parameter.numel(), dtype=parameter.dtype, device="cpu"))
            replace_data(parameter, values.view(parameter.shape))
    return model
