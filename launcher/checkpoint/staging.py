"""A rank's state on its way to disk: a bounded copy in host memory, and the rest read from the live tensors."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gacc.launcher.config.schema import Checkpoint
from gacc.ops.pinned import host_bytes

SLAB_BYTES = 1 << 24
"""torch rounds each pinned allocation up to a power of two, and keeps it. A copy of each tensor could so take twice
the state's size; slabs of this size waste less than one of them."""
CHUNK_BYTES = 1 << 22
"""The buffer that live tensors pass through."""
CPU_BYTES = 1 << 26
"""What `checkpoint.staging_mb=auto` allows a CPU rank, whose state is in host memory already."""
NODE_SHARE = 0.5
"""What `checkpoint.staging_mb=auto` allows a node's GPU ranks together, of the memory that offloading leaves."""
_ALIGN = 8
"""Each copy starts at a multiple of this many bytes, so that a slab can be viewed there as any dtype."""


def limit(settings: Checkpoint, device: str, host_memory: Callable[[], float]) -> int:
    """The most bytes that a rank may copy. `host_memory` gives its part of the node's memory."""
    if settings.staging_mb != "auto":
        return int(settings.staging_mb * 2**20)
    return CPU_BYTES if device == "cpu" else int(NODE_SHARE * host_memory())


class Snapshot:
    """The present values of 1-D tensors, for another thread to read once, in order.

    The last `limit` bytes are copied now. The others are read in place, and must not change until `wait` returns.
    """

    def __init__(self, tensors: Sequence[Tensor], limit: int, device: torch.device) -> None:
        self._device = device
        pinned = device.type == "cuda"
        self._live, rest = _split(tensors, sum(tensor.nbytes for tensor in tensors) - limit)
        self._copies = _copy_to_host(rest, pinned)
        self._buffer = host_bytes(CHUNK_BYTES if self._live else 0, pinned)
        self._ready = torch.cuda.current_stream().record_event() if pinned else None
        self._released = threading.Event()
        if not self._live:
            self._released.set()

    def __iter__(self) -> Iterator[Tensor]:
        """The values as CPU chunks, each good until the next is asked for."""
        if self._ready is not None:
            torch.cuda.set_device(self._device)  # A new thread starts on the first GPU.
            self._ready.synchronize()
        for tensor in self._live:
            buffer = self._buffer.view(tensor.dtype)
            for start in range(0, len(tensor), len(buffer)):
                chunk = tensor[start : start + len(buffer)]
                yield buffer[: len(chunk)].copy_(chunk)
        self._released.set()
        yield from self._copies

    def wait(self) -> None:
        """Returns when the live tensors have been read, or the snapshot is closed."""
        self._released.wait()

    def close(self) -> None:
        self._live = []
        self._copies = []
        self._released.set()


def _split(tensors: Iterable[Tensor], first_bytes: int) -> tuple[list[Tensor], list[Tensor]]:
    """Cuts a series of tensors at the first element that starts at or after `first_bytes`."""
    before = []
    after = []
    for tensor in tensors:
        cut = min(math.ceil(max(first_bytes, 0) / tensor.itemsize), len(tensor))
        if cut:
            before.append(tensor[:cut])
        after.append(tensor[cut:])
        first_bytes -= tensor.nbytes
    return before, after


def _copy_to_host(tensors: Sequence[Tensor], pinned: bool) -> list[Tensor]:
    """Copies tensors to the host, in chunks. From a GPU that is in stream order, ahead of the next update."""
    unallocated = sum(tensor.nbytes + _ALIGN for tensor in tensors if len(tensor))
    free = torch.empty(0, dtype=torch.uint8)  # What is left of the present slab.
    copies = []
    for rest in tensors:
        while len(rest):
            if len(free) < _ALIGN:
                free = host_bytes(min(SLAB_BYTES, _aligned(unallocated)), pinned)
                unallocated -= len(free)
            chunk = free.view(rest.dtype)[: len(rest)]
            copies.append(chunk.copy_(rest[: len(chunk)], non_blocking=True))
            free = free[_aligned(chunk.nbytes) :]
            rest = rest[len(chunk) :]
    return copies


def _aligned(size: int) -> int:
    return size + -size % _ALIGN
