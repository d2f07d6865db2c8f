"""Telling the user of a failure once, however many ranks meet it."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from gacc.launcher.cluster import slurm
from gacc.launcher.cluster.placement import is_inherited
from gacc.launcher.cluster.setback import Setback, attached
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io import footer, log_file, run_folder
from gacc.launcher.io.files import as_typed
from gacc.launcher.io.streams import echo_stderr


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    """What to tell the user; empty if it has been shown already."""
    restartable: bool = False
    """Whether a restart could get past it: a crash or a stall, as against bad input or divergence."""
    setback: Setback | None = None
    """Set if another layout could get past it."""

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> "Failure":
        setback = attached(error)
        if isinstance(error, RankFailed):
            return replace(error.failure, setback=setback or error.failure.setback)
        if isinstance(error, GaccError):
            return cls(error.status, str(error), setback=setback)
        who = "the run" if rank is None else f"rank {rank}"
        message = f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
        return cls(1, message, restartable=True, setback=setback)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Failure":
        """The inverse of `dataclasses.asdict`."""
        setback = None if fields["setback"] is None else Setback(**fields["setback"])
        return replace(cls(**fields), setback=setback)


INTERRUPTED = Failure(128 + signal.SIGINT, "interrupted")


class RankFailed(GaccError):
    """A rank's failure, raised again in the process that reports it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.status = failure.status


def users_frames(error: BaseException) -> str:
    """The traceback of an error from a user's function, less the frame of gacc's that called it and caught this."""
    below = None if error.__traceback__ is None else error.__traceback__.tb_next
    return "".join(traceback.format_exception(None, error, below)).rstrip()


class Stopped(GaccError):
    """The launcher got a signal and ended its ranks."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


_advisers: list[Callable[[Failure], str]] = []


@contextlib.contextmanager
def advising(adviser: Callable[[Failure], str]) -> Iterator[None]:
    """Has a failure that is announced meanwhile end with what `adviser` says of it, if anything."""
    _advisers.append(adviser)
    try:
        yield
    finally:
        _advisers.remove(adviser)


def announce(failure: Failure) -> None:
    """Prints a failure, unless another process of the job on this machine does."""
    if not failure.message:
        return
    if not _is_first(failure):
        time.sleep(0.5)  # torchrun ends all ranks when one exits: let the first finish printing.
        return
    lines = [f"gacc: error: {failure.message}", where_logged(failure), *(adviser(failure) for adviser in _advisers)]
    footer.wipe()  # Under torchrun, rank 0 may still have its lines on the screen.
    if failure == INTERRUPTED and footer.is_live(sys.stderr):
        echo_stderr("")  # The terminal has shown ^C.
    with log_file.copying():
        echo_stderr("\n".join(filter(None, lines)))


def where_logged(failure: Failure) -> str:
    """A line that names the run's log. Empty if there is none, or if bad input may yet take the folder back."""
    run = log_file.run()
    if run is None or (failure.status == InputError.status and not run_folder.checkpoints(run)):
        return ""
    return f"The log is {as_typed(run / run_folder.LOG)}"


def end_now(failure: Failure) -> NoReturn:
    """Ends a rank that has no launcher of gacc's to do it, whatever its main thread is doing."""
    try:
        with footer.still():
            footer.close()
            announce(failure)
    finally:
        os._exit(failure.status)


def _is_first(failure: Failure) -> bool:
    if not is_inherited():
        step = slurm.step()  # Every task of a node meets the same bad input.
        return step is None or step.local_task == 0 or failure.status != InputError.status
    # torchrun gives each rank ATTEMPT/RANK/error.json, so the attempt's folder is theirs alone.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if len(error_file.parents) < 3:
        return True
    try:
        (error_file.parents[1] / "gacc-failed").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
