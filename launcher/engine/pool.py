"""The memory that stage 3 passes from block to block: gathered weights, whole gradients and a reduction's scratch."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gacc.launcher.cluster import allocator


class _Idle(NamedTuple):
    memory: Tensor
    stream: object
    """The CUDA stream whose queued work may still use the memory."""


class BufferPool:
    """Hands a buffer that has been given back to the next taker of as many bytes.

    Idle buffers must not add to the peak. So the pool never grows while one is idle, and its users `release` those
    that they are not about to take. It is empty between passes, and so in the optimizer's step and in a save.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._idle: list[_Idle] = []
        self._largest = 0
        """The bytes of the largest buffer that has been taken."""

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor with no values, which has its storage to itself."""
        size = numel * dtype.itemsize
        place = self._find(size)
        if place is not None:
            return self._idle.pop(place).memory.view(dtype)
        self._largest = max(self._largest, size)
        self.release()
        with torch.inference_mode(False):  # Its next taker may write to it outside that mode.
            buffer = torch.empty(numel, dtype=dtype, device=self._device)
        if self._returns_pages(buffer):
            allocator.prefer_huge_pages(buffer.data_ptr(), size)
        return buffer

    def give(self, buffer: Tensor) -> None:
        """Takes back a buffer whose collectives have been waited for.

        On CUDA that wait only orders the current stream after them, so no other stream gets the buffer.
        """
        self._idle.append(_Idle(buffer.view(torch.uint8), self._current_stream()))

    def discard(self, buffer: Tensor) -> None:
        """Call it before freeing memory that cannot be pooled, so that the gap which it leaves takes no pages."""
        if buffer.untyped_storage().device.type == "cpu":
            allocator.return_pages(buffer.data_ptr(), buffer.nbytes)

    def release(self, keep: Iterable[int] = ()) -> None:
        """Frees the idle buffers, except one for each size in `keep`, in bytes."""
        wanted = Counter(keep)
        kept = []
        for idle in self._idle:
            if wanted[idle.memory.nbytes] > 0:
                wanted[idle.memory.nbytes] -= 1
                kept.append(idle)
            elif self._returns_pages(idle.memory):
                allocator.return_pages(idle.memory.data_ptr(), idle.memory.nbytes)
        self._idle = kept

    def _find(self, size: int) -> int | None:
        """The place of an idle buffer of `size` bytes that the current stream may use."""
        stream = self._current_stream()
        for place, idle in enumerate(self._idle):
            if idle.memory.nbytes == size and idle.stream == stream:
                return place
        return None

    def _returns_pages(self, buffer: Tensor) -> bool:
        """Whether a buffer's pages go back to the system when it is released, and so come new when it is made.

        The C heap would keep them. That is faster, but adds to the peak if some buffer, such as a vocabulary's, is too
        large to come from the heap.
        """
        is_on_host = buffer.untyped_storage().device.type == "cpu"
        return is_on_host and self._largest >= allocator.LARGEST_MMAP_THRESHOLD

    def _current_stream(self) -> object:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
