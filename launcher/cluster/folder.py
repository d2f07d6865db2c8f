"""Making, naming and locking the run folder, and taking it back after bad input."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import re
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from gacc.launcher.cluster import clearance, guest, slurm
from gacc.launcher.config import load
from gacc.launcher.config.plugins import record_modules
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import GaccError, InputError
from gacc.launcher.io import run_files, run_folder, staging
from gacc.launcher.io.files import expanded, file_lock, write_atomically
from gacc.launcher.io.streams import echo_stderr


def top(run_dir: str | None) -> Path:
    """The run folder if it is named, else the folder that it will be made in."""
    return expanded(str(run_dir or run_folder.RUNS)).absolute()


def make(run_dir: str | None) -> Path:
    """Makes the folder that `run.dir` names, or one of this job's own under `runs/`."""
    path = top(run_dir)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if run_dir:
            return path
        return new_folder(path) if (job := slurm.job_id()) is None else _job_folder(path, job)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Set another run.dir.") from None


class Claim:
    """A run folder, with what it held before this job. On bad input a new one is removed, and an old one restored."""

    def __init__(self, run_dir: str | None) -> None:
        self._run_dir = run_dir
        self._path: Path | None = None
        self._new_folders: list[Path] = []
        self._before: set[Path] | None = None
        self._modules: str | None = None
        self._logged_before = 0

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GaccError) and error.status == InputError.status:
            self.undo()

    def make(self) -> Path:
        above = top(self._run_dir)
        self._new_folders = [path for path in (above, *above.parents) if not os.path.lexists(path)]
        self._path = path = make(self._run_dir)
        if path != above:
            self._new_folders.insert(0, path)
        return path

    def remember(self) -> None:
        """Notes what the folder holds. Call it with the folder locked, before anything else is written."""
        assert self._path is not None
        self._before = run_files.contents(self._path)
        self._logged_before = self._logged()
        if run_files.is_ours(self._path, modules := self._path / run_folder.MODULES):
            self._modules = modules.read_text()

    def _logged(self) -> int:
        """A number that moves once training has begun."""
        assert self._path is not None
        steps = {*map(run_folder.step_of, run_folder.checkpoints(self._path))}
        steps -= {run_folder.origin(self._path).get("step")}  # A branch's copy of its trunk's checkpoint.
        return sum(path.stat().st_size for path in self._path.glob(run_folder.METRICS)) + max(steps, default=0)

    def undo(self) -> None:
        """Takes back what gacc wrote, unless training had begun. What anything else wrote stays."""
        if self._path is None:
            return
        with contextlib.suppress(OSError, InputError):
            if self._logged() not in (0, self._logged_before):
                return
            if self._modules is not None:
                write_atomically(self._path / run_folder.MODULES, self._modules)
            if self._before is not None:
                self._remove_new_files(self._path, self._before)
            for path in self._new_folders:
                path.rmdir()

    @staticmethod
    def _remove_new_files(run: Path, before: set[Path]) -> None:
        new = run_files.contents(run) - before
        if new and run / run_folder.CONFIG not in before:  # These were made before the folder could be looked at.
            new |= {*run.glob(".life-*"), *run.glob(".command-*"), run / run_files.LOCK, run / run_files.LOCK_OWNER}
        new -= {*run.glob("checkpoints/damaged-*/*")}  # Those are old files under new names.
        for path in [path for path in new if run_files.is_ours(run, path)]:
            path.unlink()
        for folder in sorted(filter(Path.is_dir, new), reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()


def refuse_the_trunk(run_dir: str | None, named: str | None) -> None:
    """Refuses a branch of `named` that would write in the run that it comes from."""
    trunk = named and run_folder.named_by(expanded(named))
    if trunk and (trunk / run_folder.CONFIG).exists() and top(run_dir).resolve().is_relative_to(trunk.resolve()):
        raise InputError(
            f"{top(run_dir)} belongs to the run of checkpoint.branch_from={named}, and a branch never writes in its "
            "trunk. Set a run.dir outside it, or resume the trunk with checkpoint.branch_from=null."
        )


@contextlib.contextmanager
def prepare(config: Config) -> Iterator[Config]:
    """Makes and locks the run folder, and yields the config that names it. An existing `config.yaml` stays."""
    refuse_the_trunk(config.run.dir, config.checkpoint.branch_from)
    with contextlib.ExitStack() as lock, Claim(config.run.dir) as claim:
        config = config.in_folder(path := claim.make())
        clearance.require(config, path)
        try:
            lock.enter_context(_locked(path))
            claim.remember()
            staging.clear_abandoned(path)
            run_files.begin(path)
            for file in clearance.appended_to(path):
                run_files.unshare(file)
            record_modules(path)
            if slurm.job_id():
                (path / _job_mark()).touch()
            if not (path / run_folder.CONFIG).exists():
                load.write(config, path / run_folder.CONFIG)
        except OSError as error:
            raise InputError(f"Cannot write in {path}: {error.strerror}. Set another run.dir.") from None
        yield config


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a second job out, and tells it who is here."""
    owner_file = folder / run_files.LOCK_OWNER  # Where locks are mandatory, the lock's own file could not be opened.

    def refuse() -> None:
        owner = (owner_file.exists() and owner_file.read_text(errors="replace")) or "another job"
        raise InputError(
            f"run.dir={folder} is in use by {owner}. Stop that job or wait for it, or set another run.dir."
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
    with contextlib.suppress(OSError):
        notes = folder / run_files.LOCK_OWNER, folder / run_files.LOCK  # Older jobs use the second.
        note = next(filter(Path.is_file, notes), None)
        if not (owner := note and re.match(r"process (\d{1,9}) on (\S+)", note.read_text(errors="replace"))):
            return False
        if owner[2] != socket.gethostname():
            return is_active
        try:
            opened = [file.path for file in psutil.Process(int(owner[1])).open_files()]
            return str(folder.resolve() / run_files.LOCK) in opened
        except psutil.Error as error:
            return isinstance(error, psutil.AccessDenied) and is_active
    return False


def requeue_mark() -> str | None:
    """In a SLURM job that was requeued, the name of a file in the run folder that this command line had before."""
    is_requeued = slurm.job_id() is not None and slurm.restarts() != "0"
    return _job_mark() if is_requeued and not guest.is_guest() else None  # A script's runs share one command line.


def _job_mark() -> str:
    return f"{_command_mark()}-{slurm.job_id()}"


def _command_mark() -> str:
    return f".command-{hashlib.sha256(ascii(sys.argv[1:]).encode()).hexdigest()[:16]}"


def stamp() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def new_folder(parent: Path) -> Path:
    """Makes a folder that is named by the time."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in _numbered(parent, stamp()):
        with contextlib.suppress(FileExistsError):
            path.mkdir()  # Of jobs that start in the same second, only one succeeds.
            break
    return path


def _job_folder(parent: Path, job: str) -> Path:
    """Claims a folder for a run in a SLURM job, and the same one again after a requeue.

    A folder is claimed once at each start of the job: by the command line that had it before, else in order.
    """
    restart = f".life-{slurm.restarts()}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    line, name = _command_mark(), f"slurm-{job}"
    existing = itertools.takewhile(Path.exists, _numbered(parent, name, "-"))
    known = [path for path in existing if (path / line).exists()]
    for path in itertools.chain(known, _numbered(parent, name, "-")):
        path.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (path / restart).touch(exist_ok=False)
            break
    (path / line).touch()
    return path


def _numbered(parent: Path, name: str, joint: str = "_") -> Iterator[Path]:
    return (parent / (name if count == 1 else f"{name}{joint}{count}") for count in itertools.count(1))
