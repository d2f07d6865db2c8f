"""Telling the user of a failure once, however many ranks meet it."""

import contextlib
import os
import signal
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from gacc.launcher.cluster import slurm
from gacc.launcher.cluster.placement import is_inherited
from gacc.launcher.cluster.setback import Setback, attached
from gacc.launcher.errors import GaccError, InputError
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


def announce(failure: Failure) -> None:
    """Prints a failure, unless another process of the job on this machine does."""
    if not failure.message:
        return
    if _is_first(failure):
        echo_stderr(f"gacc: error: {failure.message}")
    else:
        time.sleep(0.5)  # torchrun ends all ranks when one exits: let the first finish printing.


def end_now(failure: Failure) -> NoReturn:
    """Ends a rank that has no launcher of gacc's to do it, whatever its main thread is doing."""
    try:
        show_cursor()
        announce(failure)
    finally:
        os._exit(failure.status)


def show_cursor() -> None:
    """Restores the terminal's cursor, which rank 0 may have hidden when it was ended."""
    with contextlib.suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")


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
