"""Noticing the writes to a parameter that move no version counter of its own.

Most go through `.data`, for which torch has no hook. The only other way to notice one is to compare all the weights in
every update. So `Tensor.data` and `nn.Parameter.detach` are wrapped while a run lasts. They return what torch's return.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gacc.launcher.model.patching import patched

_DATA: Any = Tensor.data
_MOST_COMPARED = 1 << 12
"""The most elements of a stand-in that is copied, to tell whether a write changed it."""


@dataclass
class _Alias:
    tensor: weakref.ref[Tensor]
    witness: Tensor
    """Shares the alias's version counter and none of its memory, and outlives it."""
    version: int
    values: tuple[Tensor, Tensor] | None = None
    """The alias itself and a copy of it, where a write counts only if it changes a value."""


class _Place(NamedTuple):
    elements: range
    key: int


def stand_in_key(parameter: Tensor) -> int:
    """The key of the tensors that a module computes and hands out in a parameter's place."""
    return -id(parameter)


class Aliases:
    """The tensors that share some parameters' memory. A parameter's key is its `id`."""

    def __init__(self) -> None:
        self._tracked: set[int] = set()
        self._places: weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Place]] = weakref.WeakKeyDictionary()
        self._aliases: dict[int, list[_Alias]] = {}
        self.written: set[int] = set()
        """The keys that are known to have been written to."""
        self.short_lived: set[torch.UntypedStorage] = set()
        """Memory that is freed between its uses. A tensor that is assigned a view of it gets a copy."""

    def track(self, parameter: Tensor) -> None:
        self._tracked.add(id(parameter))
        self._add_place(parameter, id(parameter))

    def track_stand_in(self, parameter: Tensor, stand_in: Tensor) -> None:
        self._add_place(stand_in, stand_in_key(parameter))
        self._note(stand_in_key(parameter), stand_in)

    def _add_place(self, tensor: Tensor, key: int) -> None:
        start = int(tensor.storage_offset())
        self._places.setdefault(tensor.untyped_storage(), []).append(_Place(range(start, start + tensor.numel()), key))

    def _key_of(self, tensor: Tensor) -> int | None:
        """The key of a tracked parameter, or of the one that `tensor` is a view of."""
        if torch.compiler.is_compiling():
            return None
        if id(tensor) in self._tracked:
            return id(tensor)
        if type(tensor) is not Tensor or tensor.layout != torch.strided or torch._C._are_functorch_transforms_active():
            return None
        places = self._places.get(tensor.untyped_storage(), ())
        return next((place.key for place in places if tensor.storage_offset() in place.elements), None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        global current

        def data(tensor: Tensor) -> Tensor:
            return self._note(self._key_of(tensor), _DATA.__get__(tensor), is_data=True)

        def detach(parameter: Tensor) -> Tensor:
            return self._note(self._key_of(parameter), Tensor.detach(parameter))

        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(Tensor, "data", property(data, self._assign)))
            stack.enter_context(patched(nn.Parameter, "detach", detach))
            stack.enter_context(register_optimizer_step_post_hook(self._note_step))
            before, current = current, self
            try:
                yield
            finally:
                current = before

    def _assign(self, tensor: Tensor, values: Tensor) -> None:
        key = self._key_of(tensor)
        if id(values) in self._tracked:
            values = _DATA.__get__(values)  # Torch's setter would neither wait for a weight nor gather it.
        is_dense = type(values) is Tensor and values.layout == torch.strided
        if self.short_lived and is_dense and values.untyped_storage() in self.short_lived:
            values = values.detach().clone()
        _DATA.__set__(tensor, values)
        if key is not None:
            self.written.add(key)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Notes the parameters of a user's own optimizer, since a fused one moves no version counter."""
        parameters = itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
        self.written |= self._tracked.intersection(map(id, parameters))

    def _note(self, key: int | None, alias: Tensor, is_data: bool = False) -> Tensor:
        if key is not None and not alias.is_inference():
            # A function mode would call the wrapped setter, which takes this for a write.
            with torch.inference_mode(False), torch._C.DisableTorchFunction():
                witness = Tensor.detach(alias)
                _DATA.__set__(witness, witness.new_empty(0))
            # Gemma 3n clamps a small adapted weight in each forward, far outside its values.
            is_compared = is_data and key < 0 and alias.numel() <= _MOST_COMPARED
            values = (alias, alias.clone()) if is_compared else None
            self._aliases.setdefault(key, []).append(_Alias(weakref.ref(alias), witness, alias._version, values))
        return alias

    def was_written(self, key: int) -> bool:
        """Whether `.data` was assigned, or an alias changed in place, since the last call."""
        written = key in self.written
        self.written.discard(key)
        for alias in self._aliases.pop(key, ()):
            if alias.witness._version != alias.version:
                written |= alias.values is None or not torch.equal(*alias.values)
            alias.values = None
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
                _DATA.__set__(tensor, tensor.detach().clone())
        _DATA.__set__(parameter, memory.copy_(values))


current: Aliases | None = None
"""The aliases that are being recorded."""


def track_stand_in(parameter: Tensor, stand_in: Tensor) -> None:
    """Notes what a module hands out in a parameter's place. A write to it would be lost, and so stops the run."""
    if not torch.compiler.is_compiling() and current and not torch._C._are_functorch_transforms_active():
        current.track_stand_in(parameter, stand_in)
