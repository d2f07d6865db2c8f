"""What each rank is doing when a job stands still, and which rank is to blame."""

import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType

_WAITS = ("/torch/distributed/", "/launcher/distributed/collectives.py")
_NO_STALL = ("/bdb.py", "/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/triton/compiler/compiler.py")
_IDE_DEBUGGER = "/pydevd"
"""It counts only on the main thread, since it has threads of its own that never end."""
_FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Report:
    idle_s: float
    """Seconds since the rank last made progress."""
    collectives: int
    """The collectives that it has launched."""
    waits: bool
    """Whether it is blocked in a collective. On a GPU the host blocks elsewhere, so the count must tell."""
    stack: str


def report(idle_s: float, collectives: int) -> Report:
    """What this rank is doing. Call it from a thread other than the main one."""
    innermost_files = [frame.f_code.co_filename for frame in sys._current_frames().values()]
    stack = "".join(traceback.format_stack(_main_frame(), _FRAMES_SHOWN)).rstrip()
    return Report(idle_s, collectives, _any_matches(innermost_files, _WAITS), stack)


def is_excused() -> bool:
    """Whether any thread is compiling, or paused in a debugger. On a GPU, backward runs on a thread of autograd's."""
    if any(_any_matches(_files(frame), _NO_STALL) for frame in sys._current_frames().values()):
        return True
    return _any_matches(_files(_main_frame()), [_IDE_DEBUGGER])


def blame(reports: Mapping[int, Report], size: int, limit_s: float) -> str | None:
    """Why the job cannot go on, or None if the ranks that wait do so for one that is working."""
    if silent := [rank for rank in range(size) if rank not in reports]:
        return f"{_named(silent)} stalled or died: no answer came when the others asked."
    advice = f"no progress for launch.timeout_s={limit_s:g} seconds"
    if any(own.idle_s < limit_s / 2 for own in reports.values()):
        return None  # On a GPU, a rank that waits for it looks stuck.
    stuck = {rank: own for rank, own in reports.items() if not own.waits}
    if any(own.idle_s >= limit_s for own in stuck.values()):
        fewest = min(own.collectives for own in stuck.values())
        ranks = sorted(rank for rank, own in stuck.items() if own.collectives == fewest)
        return f"{_named(ranks)} stalled: {advice}. Raise that if the work is only slow. At:\n{stuck[ranks[0]].stack}"
    if not stuck:
        return (
            f"The ranks stalled waiting for each other: {advice}. The network has failed, or they ran different "
            f"collectives, as when one skips a block at sharding.stage=3. The first is at:\n{reports[0].stack}"
        )
    return None


def _files(innermost: FrameType) -> list[str]:
    return [frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost)]


def _any_matches(files: Sequence[str], parts: Sequence[str]) -> bool:
    return any(part in file for file in files for part in parts)


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _named(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + more
