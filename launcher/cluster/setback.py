"""What a failed rank tells its launcher, so that the job can go on with another layout. Nothing here imports torch."""

import contextlib
import errno
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from gacc.launcher.errors import InputError

Memory = Literal["device", "host"]
Phase = Literal["building", "training", "evaluating", "saving", "trying two samples"]
Effect = Literal["split", "recomputing", "storage"]
"""What a speed setting changes: the micro-batches, how often a block runs, or only where tensors are kept."""

_ON_HOST = re.compile(r"DefaultCPUAllocator|can(no|')t allocate memory|bad_alloc|HOST_ALLOCATION_FAILED", re.IGNORECASE)
_ON_DEVICE = re.compile(
    r"out.?of.?memory|ALLOC(ATION)?_FAILED|ErrorMemoryAllocation|Failed to CUDA c?alloc"
    r"|NOT_INITIALIZED when calling `cublasCreate",
    re.IGNORECASE,
)
"""CUDA, HIP, cuBLAS, cuDNN, NCCL and Triton raise a `RuntimeError` with one of these texts.

Backward's thread makes a cuBLAS handle of its own, which may be at the peak, and outside torch's allocator.
"""
_ON_CHIP = "out of resource"
"""A kernel needs more shared memory than the GPU has, which no layout changes. Inductor calls it `OutOfMemoryError`."""
_PHASE = "gacc_phase"
_SETBACK = "gacc_setback"


@dataclass(frozen=True)
class Setback:
    summary: str
    """The error, in one line."""
    memory: Memory | None = None
    """Which memory ran out. None for another error, whose cause may be the layout."""
    phase: Phase = "training"
    barred: dict[Effect, str] = field(default_factory=dict)
    """The effects that would change this task's result, each with the reason."""
    has_started: bool = True
    """Whether the callbacks' `on_start` had run."""
    is_tested: bool = False
    """Whether the layout had passed its trial."""
    most_tokens: int = 0
    """The tokens of the rank's largest micro-batch in the update that failed. 0 if that is not known."""
    is_one_sample: bool = False
    """Whether that micro-batch had a single sample."""
    largest_sizes: dict[str, int] = field(default_factory=dict)
    """For each `parallel` axis, the number that its size must divide. Empty if the model was not built."""


def memory_of(error: BaseException) -> Memory | None:
    """Which memory ran out, if that is what `error`, or any error that led to it, says."""
    for each in _chain(error, set()):
        memory = _own_memory(each)
        if memory == "host" and isinstance(error, InputError):  # Such as a model that no rank can build.
            return None
        if memory is not None:
            return memory
    return None


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (*members, error.__cause__, error.__context__):
        yield from _chain(inner, seen)


def _own_memory(error: BaseException) -> Memory | None:
    if isinstance(error, RuntimeError) and _ON_CHIP in str(error):
        return None
    if any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        return "host" if _ON_HOST.search(str(error)) else "device"
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "host"
    if not isinstance(error, RuntimeError):
        return None
    if _ON_HOST.search(str(error)):
        return "host"
    return "device" if _ON_DEVICE.search(str(error)) else None


@contextlib.contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Marks an error with the phase that raised it. The innermost counts."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_PHASE, phase)
        raise


def phase_of(error: BaseException) -> Phase:
    phase: Phase = vars(error).get(_PHASE, "training")
    return phase


def attach(error: BaseException, setback: Setback) -> None:
    """Sends `setback` with the error. That keeps its class, by which the watchdog and a caller of `train` know it."""
    vars(error)[_SETBACK] = setback


def attached(error: BaseException) -> Setback | None:
    return vars(error).get(_SETBACK)
