"""Turning a signal into a request to save and stop. Nothing here imports torch."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from gacc.launcher.io import footer, log_file

STOPS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_STOPPING = "gacc: saving and stopping after this update. Press Ctrl-C again to end at once."

_received: set[int] = set()


def stop_requested() -> bool:
    return bool(_received)


def forget() -> None:
    _received.clear()


def interrupted() -> bool:
    """Whether a stop came from Ctrl-C, and so from a person who wants the job to stay stopped."""
    return signal.SIGINT in _received


def is_main_thread() -> bool:
    """Whether this thread may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def caught() -> Iterator[None]:
    """Turns signals into a request to stop, in a command's own process. A second Ctrl-C raises."""
    if not is_main_thread():
        yield
        return
    _received.clear()
    before = {number: signal.signal(number, _note_or_interrupt) for number in _heeded()}
    try:
        yield
    finally:
        # Schedulers repeat their signal, which must not replace the status of a process on its way out.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if _received else handler)


@contextlib.contextmanager
def on_second_interrupt(end: Callable[[], None]) -> Iterator[None]:
    """Makes a second Ctrl-C call `end` in place of raising, since unwinding would wait for a save."""
    if signal.getsignal(signal.SIGINT) is not _note_or_interrupt:
        yield
        return

    def note_or_end(number: int, frame: FrameType | None) -> None:
        if interrupted():
            end()
        else:
            _note_or_interrupt(number, frame)

    signal.signal(signal.SIGINT, note_or_end)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _note_or_interrupt)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Blocks the stop signals. A process started meanwhile begins with them blocked, so they cannot kill it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def set_up_rank(launcher: int) -> None:
    """Installs the handlers of a rank that was started under `held`. No signal ends it: its launcher does."""
    _end_with(launcher)
    for number in _heeded():
        signal.signal(number, lambda number, _: _received.add(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def set_up_worker(rank_pid: int, _worker: int) -> None:
    """Makes a loader worker, started under `held`, heed only its rank's SIGTERM, which is how torch ends it."""
    gc.freeze()  # The rank's garbage may hold pinned tensors. Freeing one calls CUDA, which aborts a forked process.
    if sys.platform != "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        return
    if os.getppid() == rank_pid:  # Under a fork server it is not the parent.
        _end_with(rank_pid)

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank_pid:
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


def _heeded() -> list[signal.Signals]:
    """The signals that stop a run. Under nohup a hang-up stays ignored."""
    return [number for number in STOPS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


def _end_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _note_or_interrupt(number: int, _frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        if interrupted():
            raise KeyboardInterrupt
        footer.wipe()
        log_file.add(_STOPPING)
        with contextlib.suppress(OSError):  # Not `print`: the signal may have come in the middle of one.
            os.write(2, f"\n{_STOPPING}\n".encode())
    _received.add(number)
