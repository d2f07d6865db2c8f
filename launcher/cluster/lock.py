"""The lock that keeps a second job out of a run folder, and the note that says who holds it."""

import contextlib
import errno
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from gacc.launcher.cluster import slurm
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files
from gacc.launcher.io.files import file_lock, write_atomically
from gacc.launcher.io.streams import echo_stderr


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second job out, and tells it who is here."""
    owner_file = folder / run_files.LOCK_OWNER  # Where locks are mandatory, the lock's own file could not be opened.

    def refuse() -> None:
        owner = owner_file.read_text(errors="replace") if owner_file.exists() else ""
        raise InputError(
            f"run.dir={folder} is in use by {owner or 'another job'}. "
            "Stop that job or wait for it, or set another run.dir."
        )

    if _has_posix_lock(folder / run_files.LOCK):
        refuse()
    with file_lock(folder / run_files.LOCK, refuse) as is_locked:
        job = f" (SLURM job {slurm.job_id()})" if slurm.job_id() else ""
        write_atomically(owner_file, f"process {os.getpid()} on {socket.gethostname()}{job}")
        if not is_locked:
            echo_stderr(f"gacc: cannot lock {folder}, so start no second job there.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                owner_file.unlink()


def _has_posix_lock(path: Path) -> bool:
    """Whether a job of the first release holds the folder. `flock` does not see its kind of lock."""
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def is_in_use(folder: Path, is_active: bool) -> bool:
    """Whether a job holds the folder. The lock is not tried, since a job that started just then would be refused.

    A job on another machine, or another user's, cannot be looked at. It counts if the folder `is_active`.
    """
    try:
        owner = _owner(folder)
        if owner is None:
            return False
        pid, host = owner
        if host != socket.gethostname():
            return is_active
        opened = [file.path for file in psutil.Process(pid).open_files()]
        return str(folder.resolve() / run_files.LOCK) in opened
    except psutil.AccessDenied:
        return is_active
    except (psutil.Error, OSError):
        return False


def _owner(folder: Path) -> tuple[int, str] | None:
    """The process id and the host in the folder's note. The first release wrote it in the lock's own file."""
    for name in (run_files.LOCK_OWNER, run_files.LOCK):
        if (folder / name).is_file():
            found = re.match(r"process (\d{1,9}) on (\S+)", (folder / name).read_text(errors="replace"))
            return None if found is None else (int(found[1]), found[2])
    return None
