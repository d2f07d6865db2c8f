"""Keeping only this rank's slice of a region's input for backward, which gathers the rest again.

The weights' gradients need the input of all the tokens. Keeping that would take as much memory on every rank as on a
single one. Any layer may save it, or a view of it, so autograd's hooks on saved tensors find those.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.distributed.collectives import Group, Pending
from gacc.launcher.parallel import exchanges
from gacc.ops.torch_private import innermost_saved_tensors_hooks


class _View(NamedTuple):
    """What is saved in place of a view of the gathered input."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Regathering:
    """It lives for as long as autograd keeps any tensor that was saved between `begin` and `end`."""

    def __init__(self, group: Group, own: Tensor, whole: Tensor, dim: int) -> None:
        self._group = group
        self._own = own.detach()
        self._dim = dim
        self._storage: torch.UntypedStorage | None = whole.untyped_storage()
        self._hooks: torch.autograd.graph.saved_tensors_hooks | None = None
        self._is_needed = False
        self._arriving: tuple[Tensor, Pending] | None = None
        self._whole: Tensor | None = None

    @classmethod
    def begin(cls, group: Group, own: Tensor, whole: Tensor, dim: int) -> "Regathering | None":
        """None with no graph, and in a recomputed block, which keeps nothing for long."""
        if not torch.is_grad_enabled() or innermost_saved_tensors_hooks() is not None:
            return None
        self = cls(group, own, whole, dim)
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        self._hooks.__enter__()
        return self

    def end(self) -> None:
        assert self._hooks is not None
        self._hooks.__exit__()
        self._hooks = None
        self._storage = None

    def prefetcher(self) -> Callable[[], None]:
        """A function that starts the gather. A node of the graph may keep it, since it keeps no tensor."""
        reference = weakref.ref(self)

        def prefetch() -> None:
            alive = reference()
            if alive is not None and alive._is_needed:
                alive._start()

        return prefetch

    def _pack(self, tensor: Tensor) -> Tensor | _View:
        if tensor.untyped_storage() is not self._storage:
            return tensor.detach()
        self._is_needed = True
        return _View(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def _start(self) -> None:
        if self._arriving is None and self._whole is None:
            self._arriving = exchanges.start_stacking(self._group, self._own)

    def _unpack(self, saved: Tensor | _View) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        self._start()
        if self._arriving is not None:
            stack, pending = self._arriving
            pending.wait()
            self._arriving = None
            self._whole = exchanges.unstacked(stack, self._dim)
        assert self._whole is not None
        return self._whole.as_strided(*saved)
