"""Telling the user of a failure once, however many ranks meet it."""

import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from gacc.launcher.errors import GaccError


@dataclass(frozen=True)
class Failure:
    status: int
    message: str

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> "Failure":
        if isinstance(error, GaccError):
            return cls(error.status, str(error))
        who = "the run" if rank is None else f"rank {rank}"
        return cls(1, f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


class RankFailed(GaccError):
    """A rank's failure, raised again in the process that reports it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.status = failure.status


class Stopped(GaccError):
    """The launcher got a signal and ended its ranks."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


def announce(failure: Failure) -> None:
    """Print it, unless another of torchrun's ranks on this machine failed first."""
    if _is_first():
        print(f"gacc: error: {failure.message}", file=sys.stderr, flush=True)
    else:
        time.sleep(0.5)  # torchrun ends all ranks when one exits: let the first finish printing.


def _is_first() -> bool:
    # torchrun gives each rank ATTEMPT/RANK/error.json, so the attempt's folder is theirs alone.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if "LOCAL_RANK" not in os.environ or len(error_file.parents) < 3:
        return True
    try:
        (error_file.parents[1] / "gacc-failed").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
