"""Building a model whose parameters have shapes and no memory, so that no rank ever holds all of them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from gacc.launcher.model.first_weights import FirstWeights, Initialise, WeightSource
from gacc.launcher.task.abilities import Initialises, supports
from gacc.launcher.task.calls import required_arguments
from gacc.ops.torch_private import swap_contents

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_deferring = ContextVar("deferring", default=False)


def defers(task: object) -> TypeGuard[Initialises]:
    """Whether a task has a meta build. An `initialise` that takes other arguments is a helper of the task's own."""
    return supports(task, Initialises) and required_arguments(task.initialise) == 2


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if _deferring.get() and not parameter.is_meta and not nn.parameter.is_lazy(parameter):
        replace_data(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def replace_data(parameter: Tensor, data: Tensor) -> None:
    """Sets `parameter.data`, also to or from the meta device. References to it and its hooks stay good."""
    if parameter.is_meta == data.is_meta:
        parameter.data = data
        return
    new = nn.Parameter(data.data, parameter.requires_grad)  # Like the setter, it shares no version counter.
    swap_contents(parameter, new)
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


def is_deferring() -> bool:
    return _deferring.get()


def build(make: Callable[[], ModuleT], initialise: Initialise) -> ModuleT:
    """The `model()` of a shipped task: on the meta device under `deferring`, and else whole, with its first weights."""
    with deferring():
        model = make()
    if is_deferring():
        return model
    return materialise(model, FirstWeights(initialise, model, torch.initial_seed()))


def materialise(model: ModuleT, source: WeightSource, prefix: str = "") -> ModuleT:
    """Gives every meta parameter CPU memory and its first values. `prefix` is the name of `model` in a larger one."""
    for name, parameter in model.named_parameters(prefix):
        if parameter.is_meta:
            values = torch.empty(parameter.numel(), dtype=parameter.dtype, device="cpu")
            source.fill(name, 0, values)
            replace_data(parameter, values.view(parameter.shape))
    return model
