"""Start this machine's ranks, watch them, and leave none behind."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, start_processes
from torch.distributed.elastic.multiprocessing.api import RunProcsResult, SignalException
from torch.multiprocessing import _prctl_pr_set_pdeathsig  # type: ignore[attr-defined]

from gacc.launcher.cluster.failure import Failure, RankFailed, Stopped
from gacc.launcher.cluster.placement import Placement

T = TypeVar("T")

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.05
_GRACE_S = 0.5
"""After one rank fails, the time for others that meet the same error to close their files."""
_TERMINATE_S = 5


def run_ranks(body: Callable[[Placement], T], size: int, fork: bool) -> T:
    """Run `body` on `size` new processes and return rank 0's result, or raise the first failure."""
    fork = fork and sys.platform == "linux" and not torch.cuda.is_initialized()
    with tempfile.TemporaryDirectory(prefix="gacc-") as name, _elastic_contained():
        scratch = Path(name)
        first_failure = scratch / "failure"
        placements = [Placement.local(rank, size, scratch / "store") for rank in range(size)]
        context = None
        try:
            context = start_processes(
                name="gacc",
                entrypoint=_rank_main,
                args={place.rank: (body, place, first_failure, os.getpid()) for place in placements},
                envs={rank: {} for rank in range(size)},
                logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "elastic")),
                start_method="fork" if fork else "spawn",
            )
            result = _watch(context, first_failure)
        except SignalException as stop:
            _show_cursor()
            raise Stopped(stop.sigval) from None
        finally:
            for number in _SIGNALS:  # A second Ctrl-C must not cut the clean-up short.
                signal.signal(number, signal.SIG_IGN)
            if context is not None:
                context.close(timeout=_TERMINATE_S)

        if result is not None and not result.failures and not first_failure.exists():
            return cast(T, result.return_values[0])
        _show_cursor()
        # A rank that died outright is the cause: what the others reported is only their lost connection.
        if result is not None and result.failures:
            rank, death = next(iter(result.failures.items()))
            raise RankFailed(_death(rank, death.exitcode))
        raise RankFailed(pickle.loads(first_failure.read_bytes()))


def _watch(context: PContext, first_failure: Path) -> RunProcsResult | None:
    while not first_failure.exists():
        if (result := context.wait(_POLL_S, period=_POLL_S)) is not None:
            return result
    return context.wait(_GRACE_S, period=_POLL_S)


def _rank_main(body: Callable[[Placement], T], placement: Placement, first_failure: Path, launcher: int) -> T | None:
    _prctl_pr_set_pdeathsig(signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, and it ends the ranks.
    if sys.platform == "linux":  # Loader workers start the same way however this rank was started.
        multiprocessing.set_start_method("fork", force=True)
    try:
        return body(placement)
    except BaseException as error:
        own = first_failure.with_suffix(f".{placement.rank}")
        own.write_bytes(pickle.dumps(Failure.of(error, placement.rank)))
        with contextlib.suppress(FileExistsError):
            first_failure.symlink_to(own)
        # After a return elastic keeps the process alive, so its peers meet no broken connection.
        return None
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()


def _death(rank: int, code: int) -> Failure:
    if code >= 0:
        return Failure(1, f"rank {rank} exited with status {code} before the run ended.")
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " That is often the system running out of memory." if -code == signal.SIGKILL else ""
    return Failure(1, f"rank {rank} was killed by {name}.{hint}")


def _show_cursor() -> None:
    """Rank 0 hides it while it draws, and may have been ended before it could show it again."""
    with contextlib.suppress(OSError):
        if sys.stdout.isatty():
            print("\x1b[?25h", flush=True)


@contextlib.contextmanager
def _elastic_contained() -> Iterator[None]:
    """elastic takes over the signal handlers for good, and logs each failure with a traceback of its own."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    for name in ("torch.distributed.elastic.multiprocessing.api", "torch.multiprocessing.spawn"):
        logging.getLogger(name).disabled = True
    ignored = [number for number, handler in handlers.items() if handler == signal.SIG_IGN]
    handled = ",".join(number.name for number in _SIGNALS if number not in ignored)  # As under nohup.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = handled
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
