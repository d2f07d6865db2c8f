"""Starting this machine's ranks, watching them, and leaving none behind."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import NoReturn, TypeVar, cast

import psutil

from gacc.launcher.cluster import guest, machine, signals
from gacc.launcher.cluster.failure import Failure, RankFailed, Stopped
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.cluster.setback import Setback
from gacc.launcher.io import footer, log_file, progress
from gacc.launcher.io.files import atomic_path
from gacc.launcher.io.streams import echo_stderr

T = TypeVar("T")
End = Callable[[Failure], None]
Body = Callable[[Placement, End], T]
"""What a rank runs. Any of its threads may end the job through the second argument."""

_HANG_UPS = (signal.SIGHUP, signal.SIGQUIT)
_POLL_S = 0.1
_GRACE_S = 0.5
"""After one rank fails, the time for others that meet the same error to close their files."""
_EXIT_S = 10


def run_ranks(
    body: Body[T],
    placements: Sequence[Placement],
    fork: bool,
    limit_s: float,
    elsewhere: Callable[[], Failure | None] = lambda: None,
    first: Callable[[Failure], Failure] = lambda failure: failure,
) -> T:
    """Runs `body` on a new process for each placement. Returns the first one's result, or raises the first failure.

    `limit_s` is how long a rank may stay suspended, and `elsewhere` tells of a failure on another machine. `first`
    gives the failure of the whole job. It is asked before the ranks are killed, which other machines would report too.
    """
    machine.import_torch()
    import torch  # Not at the top: a spawned rank would import it before it could say so.

    progress.starting("Starting the ranks")
    fork = fork and sys.platform == "linux" and not torch.cuda.is_initialized()
    ranks: dict[int, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="gacc-") as name, _hang_ups_raised():
        scratch = Path(name)
        try:
            if not fork:
                with signals.held():  # On its own, since starting it releases the signals.
                    resource_tracker.ensure_running()
            with signals.held():
                for placement in placements:
                    ranks[placement.rank] = _start(body, placement, scratch, fork)
            failure = _watch(ranks, scratch, limit_s, elsewhere)
            if failure is not None:
                raise RankFailed(first(failure))
            for done in ranks.values():
                done.join(_EXIT_S)
            return cast(T, pickle.loads((scratch / f"result.{placements[0].rank}").read_bytes()))
        finally:
            with signals.held():
                _kill(list(ranks.values()))
            footer.close()
            footer.wipe()  # Rank 0 may have been killed with its lines on the screen.
            _show_faults(scratch)


def _start(body: Body[T], placement: Placement, scratch: Path, fork: bool) -> BaseProcess:
    """Starts a rank's process. Not with torch's launchers, which would end it at a signal, during a save."""
    context = multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
    join_log = partial(log_file.join, log_file.run(), log_file.is_copying())
    process = context.Process(target=_rank_main, args=(body, placement, scratch, os.getpid(), join_log))
    with guest.main_hidden() if guest.is_guest() else contextlib.nullcontext():
        process.start()
    return process


def _watch(
    ranks: Mapping[int, BaseProcess], scratch: Path, limit_s: float, elsewhere: Callable[[], Failure | None]
) -> Failure | None:
    suspended_s = dict.fromkeys(ranks, 0.0)
    passed_on = False
    oom_kills = machine.oom_kills()
    while True:
        codes = {rank: process.exitcode for rank, process in ranks.items()}
        busy = [rank for rank in ranks if not (scratch / f"result.{rank}").exists()]
        if not busy:
            return None
        # A rank that died outright is the cause: what the others report is only their lost connection.
        for rank in busy:
            code = codes[rank]
            if code == -signal.SIGKILL and machine.oom_kills() > oom_kills:
                message = f"rank {rank} was killed by the system for lack of memory"
                return Failure(1, f"{message}.", restartable=True, setback=Setback(message, "host"))
            if code is not None:
                return _death(rank, code)
        if (scratch / "failure").exists():
            time.sleep(_GRACE_S)
            return cast(Failure, pickle.loads((scratch / "failure").read_bytes()))
        failure = elsewhere()
        if failure is not None:
            return failure
        for rank in busy:
            suspended_s[rank] = suspended_s[rank] + _POLL_S if _is_suspended(ranks[rank]) else 0.0
            if suspended_s[rank] > limit_s:
                message = f"rank {rank} stalled: it was suspended for launch.timeout_s={limit_s:g} seconds."
                return Failure(1, message, restartable=True)
        if signals.stop_requested() and not passed_on:
            os.kill(cast(int, ranks[busy[0]].pid), signal.SIGUSR1)  # One is enough: it tells the others.
            passed_on = True
        connection.wait([ranks[rank].sentinel for rank in busy], _POLL_S)


def _show_faults(scratch: Path) -> None:
    """Prints the stack of each rank that crashed in native code."""
    for path in sorted(scratch.glob("fault.*")):
        stack = path.read_text(errors="replace").partition("\nExtension modules:")[0].strip()
        if stack:
            with log_file.copying():
                echo_stderr(f"gacc: rank {path.suffix[1:]} crashed:\n{stack}")


def _rank_main(body: Body[T], placement: Placement, scratch: Path, launcher: int, join_log: Callable[[], None]) -> None:
    signals.set_up_rank(launcher)
    faulthandler.enable(os.open(scratch / f"fault.{placement.rank}", os.O_WRONLY | os.O_CREAT))
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # The launcher gets it too, and ends the ranks.
    if sys.platform == "linux":  # Loader workers start the same way however this rank was started.
        multiprocessing.set_start_method("fork", force=True)

    def fail(failure: Failure) -> None:
        own = scratch / f"failure.{placement.rank}.{time.monotonic_ns()}"
        own.write_bytes(pickle.dumps(failure))
        with contextlib.suppress(FileExistsError):
            (scratch / "failure").symlink_to(own)

    try:
        with log_file.recording(), progress.silenced(placement.rank != 0):
            join_log()
            result = pickle.dumps(body(placement.with_store(scratch / "store"), fail))
    except BaseException as error:
        fail(Failure.of(error, placement.rank))
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        while os.getppid() == launcher:  # Stay, so that the other ranks meet no broken connection.
            time.sleep(_POLL_S)
    else:
        with atomic_path(scratch / f"result.{placement.rank}") as draft:
            draft.write_bytes(result)


def _is_suspended(process: BaseProcess) -> bool:
    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _kill(processes: Sequence[BaseProcess]) -> None:
    """Kills the ranks. All are suspended first, so that none lives to complain of a peer's end."""
    for process in processes:
        if process.is_alive():
            os.kill(cast(int, process.pid), signal.SIGSTOP)
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _death(rank: int, code: int) -> Failure:
    if code >= 0:
        return Failure(1, f"rank {rank} exited with status {code} before the run ended.", restartable=True)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = {
        "SIGKILL": " That is often the system running out of memory.",
        "SIGABRT": " At sharding.stage=3 that often means that the ranks ran different blocks.",
    }.get(name, "")
    return Failure(1, f"rank {rank} was killed by {name}.{hint}", restartable=True)


@contextlib.contextmanager
def _hang_ups_raised() -> Iterator[None]:
    def stop(number: int, _frame: FrameType | None) -> NoReturn:
        raise Stopped(number)

    # Not under nohup, nor where `gacc train` takes the signal as a request to save.
    heeded = [number for number in _HANG_UPS if signal.getsignal(number) == signal.SIG_DFL]
    before = {number: signal.signal(number, stop) for number in heeded} if signals.is_main_thread() else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
