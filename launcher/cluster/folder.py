"""The run folder."""

import itertools
import time
from pathlib import Path

from gacc.launcher.config import load
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError


def make(run_dir: str | None) -> Path:
    """The folder that `run.dir` names, or a new one under `runs/`. It may not hold a run already."""
    path = Path(str(run_dir or "runs")).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not run_dir:
            return _new_folder(path)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Set another run.dir.") from None
    if (path / "metrics.jsonl").exists():
        raise InputError(f"run.dir={path} already holds a run. Set another run.dir, or remove that folder.")
    return path


def prepare(config: Config) -> Config:
    """Make the run folder, write `config.yaml` there, and return the config that names it."""
    path = make(config.run.dir)
    config = with_dir(config, path)
    try:
        load.write(config, path / "config.yaml")
    except OSError as error:
        raise InputError(f"Cannot write in {path}: {error.strerror}. Set another run.dir.") from None
    return config


def with_dir(config: Config, path: Path) -> Config:
    return config.model_copy(update={"run": config.run.model_copy(update={"dir": str(path)})})


def _new_folder(parent: Path) -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for count in itertools.count(1):
        path = parent / (stamp if count == 1 else f"{stamp}_{count}")
        try:
            path.mkdir()  # Of jobs that start in the same second, only one succeeds.
        except FileExistsError:
            continue
        break
    return path
