"""Names for new run folders, and the marks by which a requeued SLURM job finds its folder again."""

import contextlib
import hashlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.cluster import guest, slurm


def stamp() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def new_folder(parent: Path) -> Path:
    """Makes a folder that is named by the time."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in _numbered(parent, stamp(), "_"):
        with contextlib.suppress(FileExistsError):
            path.mkdir()  # Of jobs that start in the same second, only one succeeds.
            break
    return path


def job_folder(parent: Path, job: str) -> Path:
    """Claims a folder for a run in a SLURM job, and the same one again after a requeue.

    A job may start several runs. At each start of the job, a folder goes to one run only: the one with the command
    line that had it before, or else the first that asks.
    """
    start_mark = f".life-{slurm.restarts()}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    command_mark = _command_mark()
    name = f"slurm-{job}"
    existing = itertools.takewhile(Path.exists, _numbered(parent, name, "-"))
    had_before = [path for path in existing if (path / command_mark).exists()]
    for path in itertools.chain(had_before, _numbered(parent, name, "-")):
        path.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (path / start_mark).touch(exist_ok=False)
            break
    (path / command_mark).touch()
    return path


def job_mark() -> str:
    """The name of a file that says that this command line, in this SLURM job, uses a run folder."""
    return f"{_command_mark()}-{slurm.job_id()}"


def requeue_mark() -> str | None:
    """In a SLURM job that was requeued, the name of a file in the run folder that this command line had before."""
    if guest.is_guest():  # A script's runs share one command line.
        return None
    is_requeued = slurm.job_id() is not None and slurm.restarts() != "0"
    return job_mark() if is_requeued else None


def _command_mark() -> str:
    return f".command-{hashlib.sha256(ascii(sys.argv[1:]).encode()).hexdigest()[:16]}"


def _numbered(parent: Path, name: str, separator: str) -> Iterator[Path]:
    yield parent / name
    for count in itertools.count(2):
        yield parent / f"{name}{separator}{count}"
