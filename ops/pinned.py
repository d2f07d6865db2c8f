"""Host tensors that a GPU can copy to and from while the host works.

torch's pinned allocator rounds each size up to a power of two and never gives it back, so 33 GB of moments could take
64. Such state is mapped at its exact size and then registered with CUDA. The mapping is shared, so that a loader's
forked workers do not end up with a copy of each page that an update writes.

When CUDA cannot pin, it says "out of memory", as it does of the GPU. Here that is a `MemoryError`, which tells
`launch.refit` that more offloading would not help.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gacc.ops.torch_private import FakeTensor


def _cannot_pin(size: int) -> MemoryError:
    return MemoryError(
        f"CUDA cannot pin {size:,} more bytes of host memory. Other programs may be using it, or the system may limit "
        "pinned memory, as WSL does."
    )


class _PinnedPages(mmap.mmap):
    _unpin: Callable[[], object] | None = None

    def pin(self, device: torch.device) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        runtime = torch.cuda.cudart()
        try:
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(self), 0))
        except torch.cuda.CudaError as error:
            # CUDA keeps the error until the next kernel reports it as its own, and torch has no other way to clear it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            raise _cannot_pin(len(self)) from error
        self._unpin = partial(runtime.cudaHostUnregister, address)

    def __del__(self) -> None:
        if self._unpin is not None:
            self._unpin()


def zeros(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector in the host memory of `device`. Only a GPU pins it, and the meta device has no memory for it."""
    if device.type == "meta":
        return torch.empty(numel, dtype=dtype, device=device)
    size = max(numel, 1) * dtype.itemsize
    if device.type == "cuda":
        pages = _PinnedPages(-1, size)
        pages.pin(device)
        return torch.frombuffer(pages, dtype=dtype)[:numel]
    return torch.frombuffer(mmap.mmap(-1, size), dtype=dtype)[:numel]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. From pageable memory, a copy of over 64 KB could make the host wait for the GPU."""
    if device.type == "cuda" and not isinstance(tensor, FakeTensor):
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def host_bytes(size: int, pin: bool) -> Tensor:
    """Bytes with no values, from torch's allocator. It holds pinned ones until their copies have ended."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)
    except RuntimeError as error:
        if pin and "out of memory" in str(error):
            raise _cannot_pin(size) from error
        raise
