"""A rank's share of its machine: a GPU, some cores and a compiler cache."""

import math
import os
import tempfile
from pathlib import Path

from gacc.launcher.errors import InputError

NO_GPU = "device=cuda, but torch sees no GPU. Use device=cpu, or check the driver and CUDA_VISIBLE_DEVICES."


def device_index(local_rank: int, visible: int) -> int:
    """A rank that sees one GPU was given its own by a scheduler. Otherwise its local rank picks."""
    if visible == 0:
        raise InputError(NO_GPU)
    if visible == 1:
        return 0
    if local_rank >= visible:
        raise InputError(
            f"Local rank {local_rank} sees only {visible} GPUs. Start at most {visible} ranks on this "
            "machine, or give each rank a GPU of its own."
        )
    return local_rank


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def threads_for_rank(local_size: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    return max(1, usable_cores() // local_size)


def use_local_compiler_cache() -> None:
    """Triton caches in the home folder, where ranks of many machines race over a network file system.

    Inductor's own default is already in the machine's temporary folder.
    """
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    cache = Path(tempfile.gettempdir()) / f"gacc-triton-{os.getuid()}"
    cache.mkdir(mode=0o700, exist_ok=True)
    is_ours = cache.lstat().st_uid == os.getuid()  # Code is loaded from it.
    os.environ["TRITON_CACHE_DIR"] = str(cache) if is_ours else tempfile.mkdtemp(prefix="gacc-triton-")
