"""The host's memory: glibc's allocator, and the pages behind its large blocks."""

import ctypes
import mmap
import os
import sys

from gacc.launcher.cluster import guest

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MADV_HUGEPAGE = 14
LARGEST_MMAP_THRESHOLD = 32 << 20
"""From this many bytes on, glibc maps new pages for a block, and leaves the free pages of its heap unused."""


def configure(on_cpu: bool) -> None:
    """Gives back the pages of the model's first weights, which have moved into buckets.

    From then on a CPU rank keeps the pages that it frees. By default they go back to the system after each
    backward, and the next forward takes a page fault for every one. `MALLOC_*` variables win, and a user's own
    process goes without, since it cannot be undone.
    """
    if sys.platform != "linux":
        return
    glibc = ctypes.CDLL(None)
    if not hasattr(glibc, "malloc_trim"):  # Another C library, such as musl.
        return
    glibc.malloc_trim(0)
    if on_cpu and not guest.is_guest() and not any(name.startswith("MALLOC_") for name in os.environ):
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        glibc.mallopt(_M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)


def return_pages(address: int, size: int) -> None:
    """Gives the system the whole pages of a block that is about to be freed. Their values are lost."""
    if sys.platform == "linux":
        _advise(address, size, mmap.MADV_DONTNEED)


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks that a new block be filled in with one page fault for every 2 MiB, instead of every 4 KiB."""
    if sys.platform == "linux":
        _advise(address, size, _MADV_HUGEPAGE)


def _advise(address: int, size: int, advice: int) -> None:
    """Calls `madvise` on the pages that lie wholly inside a block."""
    skipped = -address % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), advice)
