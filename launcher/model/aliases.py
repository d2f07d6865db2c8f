"""Keeping track of the tensors that `parameter.data` and `parameter.detach()` hand out.

A write through `.data` moves no version counter of the parameter, and torch has no hook for it. The only other way to
notice one is to compare all the weights in every update. So `nn.Parameter` gets its own `data` and `detach` while a run
lasts. They return what torch's return.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.model.patching import patched

_DATA: Any = Tensor.data


@dataclass
class _Alias:
    tensor: weakref.ref[Tensor]
    witness: Tensor
    """Shares the alias's version counter, and outlives it."""
    version: int


class Aliases:
    """The aliases of some parameters. A key is a parameter's `id`."""

    def __init__(self) -> None:
        self._tracked: set[int] = set()
        self._aliases: dict[int, list[_Alias]] = {}
        self._assigned: set[int] = set()
        self.short_lived: set[torch.UntypedStorage] = set()
        """Memory that is freed between its uses. A parameter that is assigned a view of it gets a copy."""

    def track(self, key: int) -> None:
        self._tracked.add(key)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def get_data(parameter: Tensor) -> Tensor:
            return self._note(parameter, _DATA.__get__(parameter))

        def set_data(parameter: Tensor, values: Tensor) -> None:
            _DATA.__set__(parameter, values)
            if self.short_lived and values.layout == torch.strided and values.untyped_storage() in self.short_lived:
                _DATA.__set__(parameter, values.detach().clone())
            self._assigned.add(id(parameter))

        def detach(parameter: Tensor) -> Tensor:
            return self._note(parameter, Tensor.detach(parameter))

        with patched(nn.Parameter, "data", property(get_data, set_data)), patched(nn.Parameter, "detach", detach):
            yield

    def _note(self, parameter: Tensor, alias: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and id(parameter) in self._tracked and not alias.is_inference():
            noted = _Alias(weakref.ref(alias), Tensor.detach(alias), alias._version)
            self._aliases.setdefault(id(parameter), []).append(noted)
        return alias

    def was_written(self, key: int) -> bool:
        """Whether `.data` was assigned, or an alias changed in place, since the last call."""
        written = key in self._assigned
        self._assigned.discard(key)
        for alias in self._aliases.pop(key, ()):
            written |= alias.witness._version != alias.version
            if alias.tensor() is not None:
                alias.version = alias.witness._version
                self._aliases.setdefault(key, []).append(alias)
        return written

    def any_held(self) -> bool:
        return any(alias.tensor() is not None for aliases in self._aliases.values() for alias in aliases)

    def move_in(self, parameter: Tensor, memory: Tensor, values: Tensor) -> None:
        """Writes `values` into `memory`, and makes that the parameter's data.

        Its aliases there first get copies, so that after `old = p.data; p.data = new`, `old` keeps the old values.
        """
        for alias in self._aliases.pop(id(parameter), ()):
            tensor = alias.tensor()
            if tensor is not None and tensor.untyped_storage() is memory.untyped_storage():
                tensor.data = tensor.detach().clone()
        _DATA.__set__(parameter, memory.copy_(values))
