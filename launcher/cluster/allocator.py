"""Setting glibc's allocator up for a loop that frees and takes the same memory in every update."""

import ctypes
import os
import sys

from gacc.launcher.cluster import guest

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20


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
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
