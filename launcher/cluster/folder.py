"""The run folder."""

import contextlib
import hashlib
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.cluster import slurm
from gacc.launcher.cluster.lock import locked
from gacc.launcher.config import load, saved
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.paths import expanded


def top(run_dir: str | None) -> Path:
    """The run folder if it is named, else the folder that it will be made in."""
    return expanded(str(run_dir or "runs")).absolute()


def make(run_dir: str | None) -> Path:
    """The folder that `run.dir` names, or one of this job's own under `runs/`."""
    path = top(run_dir)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if run_dir:
            return path
        return new_folder(path) if (job := slurm.job_id()) is None else _job_folder(path, job)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Set another run.dir.") from None


@contextlib.contextmanager
def prepare(config: Config) -> Iterator[Config]:
    """Make the run folder, lock it, and give the config that names it. An existing `config.yaml` is left alone."""
    path = make(config.run.dir)
    config = with_dir(config, path)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
            saved.record_modules(path)
            if not (path / saved.CONFIG).exists():
                load.write(config, path / saved.CONFIG)
        except OSError as error:
            raise InputError(f"Cannot write in {path}: {error.strerror}. Set another run.dir.") from None
        yield config


def with_dir(config: Config, path: Path | None) -> Config:
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": path and str(path)})})


def stamp() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def new_folder(parent: Path) -> Path:
    """Named by the time."""
    parent.mkdir(parents=True, exist_ok=True)
    for path in _numbered(parent, stamp()):
        with contextlib.suppress(FileExistsError):
            path.mkdir()  # Of jobs that start in the same second, only one succeeds.
            break
    return path


def _job_folder(parent: Path, job: str) -> Path:
    """Each run in a SLURM job gets a folder, and the same one again after a requeue.

    A folder is claimed once in each life of the job: by the command line that had it before, else in order.
    """
    life = f".life-{slurm.restarts()}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    line = f".command-{hashlib.sha256(ascii(sys.argv[1:]).encode()).hexdigest()[:16]}"
    name = f"slurm-{job}"
    existing = itertools.takewhile(Path.exists, _numbered(parent, name, "-"))
    known = [path for path in existing if (path / line).exists()]
    for path in itertools.chain(known, _numbered(parent, name, "-")):
        path.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (path / life).touch(exist_ok=False)
            break
    (path / line).touch()
    return path


def _numbered(parent: Path, name: str, joint: str = "_") -> Iterator[Path]:
    return (parent / (name if count == 1 else f"{name}{joint}{count}") for count in itertools.count(1))
