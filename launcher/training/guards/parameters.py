"""Stopping a run whose model has parameters that the engine would never update or save."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gacc.launcher.assembly.job import Job
from gacc.launcher.distributed.mesh import DATA
from gacc.launcher.engine.watch import fingerprint
from gacc.launcher.errors import InputError

_DEEPEST, _LONGEST = 3, 1000
"""The search for a task's own parameters goes this deep, into containers up to this length. Longer ones are data."""


def _held_by(value: object, name: str, depth: int = _DEEPEST) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(value, nn.Parameter):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(name)
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held_by(item, f"{name}[{key!r}]", depth - 1)


def _gradient_mark(parameter: Tensor) -> tuple[int, int] | None:
    """What moves when a parameter gets a gradient."""
    return None if parameter.grad is None else (id(parameter.grad), parameter.grad._version)


@dataclass
class _Outsider:
    """A parameter that is no part of the model."""

    name: str
    parameter: Tensor
    gradient: tuple[int, int] | None
    """The mark of the gradient that it came with."""
    state: tuple[int, float] | None = None
    """Its version and fingerprint when it first got a gradient."""
    is_trained: bool = False
    """Whether the user's own code updates it."""


class ParameterGuard:
    def __init__(self, job: Job) -> None:
        self._model, self._engine, self._statistics = job.root.model, job.state.engine, job.root.statistics
        self._changes, self._data_ranks = job.changes, job.state.mesh.size(*DATA)
        self._is_on = hasattr(self._engine, "watch")  # An engine of a user's own may replace parameters itself.
        named = dict(self._model.named_parameters())
        self._trained = {name: named[name] for name in job.state.shard.rules if name in named}
        self._base = {name: named[name] for name in (job.state.lora.base if job.state.lora else ()) if name in named}
        self._index()
        for parameter in self._untrained.values():
            parameter.grad = None
        self._outsiders: dict[int, _Outsider] = {}
        owners = {"task": job.root.task} | dict(self._model.named_modules(prefix="model"))
        for prefix, owner in owners.items():
            self._find_outsiders(prefix, owner)

    def _index(self) -> None:
        modules = [module for module in self._model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._tables = [table for module in modules for table in (module._parameters, module._modules)]
        self._members = self._current_members()
        named, trained = dict(self._model.named_parameters()), set(map(id, self._trained.values()))
        self._untrained = {name: parameter for name, parameter in named.items() if id(parameter) not in trained}
        self._inside = set(map(id, named.values()))

    def _current_members(self) -> list[object]:
        """The names and ids of all the submodules and parameters."""
        values = itertools.chain.from_iterable(table.values() for table in self._tables)
        return [*itertools.chain.from_iterable(self._tables), *map(id, values)]

    def _find_outsiders(self, prefix: str, owner: object) -> None:
        attributes = {
            key: x for key, x in getattr(owner, "__dict__", {}).items() if key not in ("_modules", "_parameters")
        }
        found = [pair for key, value in attributes.items() for pair in _held_by(value, f"{prefix}.{key}")]
        if prefix == "task":
            found += _held_by(owner, prefix)
        for name, parameter in found:
            if id(parameter) not in self._inside and not parameter.is_inference():
                outsider = _Outsider(name, parameter, _gradient_mark(parameter))
                self._outsiders.setdefault(id(parameter), outsider)

    def check_model(self) -> None:
        """Raises if a parameter that the engine looks after is no longer in its place. Takes in other changes."""
        if not self._is_on or self._current_members() == self._members:
            return
        named = dict(self._model.named_parameters(remove_duplicate=False))
        for name, parameter in (self._trained | self._base).items():
            if named.get(name) is not parameter:
                raise InputError(
                    f"The task or a callback replaced, renamed or removed {name}, so updates and checkpoints would "
                    "miss it. Write into the parameter instead, as with copy_, `.data =` or load_state_dict without "
                    "assign=True. Add layers, pruning and parametrizations in the task's model()."
                )
        self._index()
        self._changes.follow_new(self._untrained)
        if self._statistics is not None:
            self._statistics.install(self._model)

    def check_gradients(self, loss_scale: float) -> None:
        """Raises if an update has given a gradient to a parameter that does not train."""
        if not self._is_on:
            return
        self.check_model()
        with torch._C.DisableTorchFunctionSubclass():
            thawed = [name for name, p in self._untrained.items() if p.requires_grad and p.grad is not None]
        if thawed:
            raise InputError(
                f"{thawed[0]} gets a gradient and would never be updated: it was frozen or missing when the run was "
                "built. Leave it trainable in the task's model(), or under LoRA name it in lora.also_train. A callback "
                "may then freeze it with requires_grad_(False), from on_start, and unfreeze it later."
            )
        self._check_outsiders(is_exact=self._data_ranks == 1 and loss_scale == 1)

    def _check_outsiders(self, is_exact: bool) -> None:
        """With `is_exact`, their gradients are a plain loop's, so the user's own code may update them."""
        strangers = getattr(self._engine, "strangers", {})
        for key, parameter in strangers.items():
            if key not in self._inside and key not in self._outsiders:
                name = f"A parameter of the shape {tuple(parameter.shape)}"
                self._outsiders[key] = _Outsider(name, parameter, None)
        for key, outsider in self._outsiders.items():
            if not outsider.is_trained and key not in self._inside:
                _check_outsider(outsider, may_be_trained=is_exact or key not in strangers)


def _check_outsider(outsider: _Outsider, may_be_trained: bool) -> None:
    """Raises for a parameter with a gradient, unless it may be trained and has changed by the next update."""
    parameter = outsider.parameter
    if outsider.state is None and _gradient_mark(parameter) in (None, outsider.gradient):
        return
    state = parameter._version, fingerprint(parameter).item()
    if may_be_trained and outsider.state is None:
        outsider.state = state
    elif may_be_trained and state != outsider.state:
        outsider.is_trained = True
    else:
        raise InputError(
            f"{outsider.name} gets a gradient, and is no parameter of the module that model() returns. gacc would "
            "never update it, nor unscale that gradient or sum it over the ranks. Register it in the model, a list as "
            "an nn.ModuleList, or else freeze it with requires_grad_(False)."
        )
