"""NF4 weights for a module that computes with them in its own way, such as stacked experts.

Such a module gets an ordinary tensor, which autograd would keep until backward. Here autograd keeps only the place of
each view that it saves, and backward dequantises that part again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.ops import nf4
from gacc.ops.torch_private import innermost_saved_tensors_hooks, version


class _View(NamedTuple):
    """What stands for a saved view of a dequantised weight."""

    weight: nf4.Weight
    run: nf4.Pass
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def values(self) -> Tensor:
        """Dequantises only the blocks that the view touches, so a loop over experts takes each once."""
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        blocks = slice(self.offset // nf4.BLOCK, last // nf4.BLOCK + 1)
        values = self.run(self.weight.codes[blocks], self.weight.scales[blocks], self.weight.dtype)
        return values.as_strided(self.shape, self.strides, self.offset % nf4.BLOCK)


class _DerivedView(NamedTuple):
    """What stands for a saved view of a tensor that was made of a dequantised weight."""

    make: Callable[[], Tensor]
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @torch.no_grad()
    def values(self) -> Tensor:
        return self.make().to(self.dtype).as_strided(self.shape, self.strides, self.offset)


class _Kept(NamedTuple):
    """Any other saved tensor. It is detached, since a saved output would else hold the node that holds it."""

    tensor: Tensor
    version: int

    def values(self) -> Tensor:
        if version(self.tensor) != self.version:  # Autograd leaves this check to the hooks.
            raise RuntimeError("A tensor that backward needs has been modified by an inplace operation.")
        return self.tensor


class _Reads:
    """The weights that one call of a module has read."""

    def __init__(self) -> None:
        self._values: dict[int, Tensor] = {}
        """By the `id` of a weight's codes."""
        self._origins: dict[torch.UntypedStorage, tuple[nf4.Weight, nf4.Pass]] = {}
        self._derived: dict[torch.UntypedStorage, tuple[Callable[[], Tensor], torch.dtype]] = {}
        # Only the innermost hooks run. Activation checkpointing has its own, which must get all the other tensors.
        self._outer = innermost_saved_tensors_hooks()

    def read(self, weight: nf4.Weight, run: nf4.Pass) -> Tensor:
        key = id(weight.codes)
        if key not in self._values:
            values = weight.values(run)
            self._values[key] = values
            self._origins[values.untyped_storage()] = weight, run
        return self._values[key]

    def note_derived(self, tensor: Tensor, make: Callable[[], Tensor]) -> None:
        self._derived[tensor.untyped_storage()] = make, tensor.dtype

    def clear(self) -> None:
        self._values.clear()
        self._origins.clear()
        self._derived.clear()

    def pack(self, tensor: Tensor) -> Any:
        view = self._view(tensor)
        if view is not None:
            return view
        if self._outer is None:
            return _Kept(Tensor.detach(tensor), version(tensor))
        return self._outer[0](tensor)

    def _view(self, tensor: Tensor) -> _View | _DerivedView | None:
        """What can stand for a tensor, if backward can make it again."""
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
            return None
        offset = int(tensor.storage_offset())
        origin = self._origins.get(tensor.untyped_storage())
        if origin is not None and tensor.dtype == origin[0].dtype:
            return _View(*origin, tensor.shape, tensor.stride(), offset)
        derived = self._derived.get(tensor.untyped_storage())
        if derived is not None and tensor.dtype == derived[1]:
            return _DerivedView(*derived, tensor.shape, tensor.stride(), offset)
        return None

    def unpack(self, packed: Any) -> Tensor:
        if self._outer is None or isinstance(packed, _View | _DerivedView):
            tensor: Tensor = packed.values()
            return tensor
        return self._outer[1](packed)


class _Calls(threading.local):
    """On a GPU, backward recomputes blocks on a thread of its own."""

    innermost: _Reads | None = None


_calls = _Calls()


@contextlib.contextmanager
def keeping_none() -> Iterator[None]:
    """Encloses a module's call. `read` dequantises a weight once in it, and no result outlives it."""
    reads = _Reads()
    before = _calls.innermost
    _calls.innermost = reads
    try:
        with torch.autograd.graph.saved_tensors_hooks(reads.pack, reads.unpack):
            yield
    finally:
        _calls.innermost = before
        reads.clear()


def read(weight: nf4.Weight, run: nf4.Pass) -> Tensor:
    """The weight's values. Outside `keeping_none` they are a new tensor like any other."""
    if _calls.innermost is None:
        return weight.values(run)
    return _calls.innermost.read(weight, run)


def derived(make: Callable[[], Tensor]) -> Tensor:
    """The new tensor that `make` returns, such as a weight plus its adapter. In `keeping_none`, backward remakes it."""
    tensor = make()
    if not torch.compiler.is_compiling() and _calls.innermost is not None:
        _calls.innermost.note_derived(tensor, make)
    return tensor
