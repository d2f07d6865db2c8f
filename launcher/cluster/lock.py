"""Keeping a second job out of a run folder."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.cluster import slurm
from gacc.launcher.errors import InputError
from gacc.launcher.report.streams import remark


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: it works over NFS, ends with its process however that ends, and no forked child inherits it."""
    with (folder / ".lock").open("a+", encoding="utf-8", errors="replace") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise InputError(
                    f"run.dir={folder} is in use by {file.read() or 'another job'}. "
                    "Stop that job or wait for it, or set another run.dir."
                ) from None
            remark(f"gacc: cannot lock {folder} ({error.strerror}), so start no second job there.")
        job = f" (SLURM job {slurm.job_id()})" if slurm.job_id() else ""
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}{job}")
        file.flush()
        yield
