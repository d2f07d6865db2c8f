"""Finding the run folders under a folder."""

import logging
import os
from collections import deque
from pathlib import Path

from gacc.launcher.io import run_folder

log = logging.getLogger(__name__)

MAX_FOLDERS = 10_000
"""The most folders to look in that hold no run."""
_PARTS_OF_A_RUN = frozenset({"checkpoints", "logs", "slurm", "tensorboard", "wandb"})


def find(top: Path) -> list[Path]:
    """The runs at and under `top`, newest first. Folders that cannot be read come last, since they may be runs.

    The newest is the one that was started or resumed last. Unlike the last write, that does not change from moment to
    moment while several are running.
    """
    runs: set[Path] = set()
    seen = set()
    others = 0
    folders = deque([top])
    links = deque[Path]()  # They are followed last, so that a run is found under its real name.
    while (folders or links) and others < MAX_FOLDERS:
        folder = folders.popleft() if folders else links.popleft()
        try:
            status = folder.stat()
            identity = status.st_dev, status.st_ino
            if identity in seen:
                continue
            seen.add(identity)
            inner = subfolders(folder)
            is_a_run = is_run(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            inner = {}
            is_a_run = folder.parent not in runs
        if is_a_run:
            runs.add(folder)
        else:
            others += 1
        for name, is_link in sorted(inner.items()):
            if name.startswith(".") or (is_a_run and name in _PARTS_OF_A_RUN):
                continue
            queue = links if is_link else folders
            queue.append(folder / name)
    if folders or links:
        log.warning("The search of %s ended after %s folders with no run. Runs may be missing.", top, f"{others:,}")
    return sorted(runs, key=lambda run: (started(run), str(run)), reverse=True)


def subfolders(folder: Path) -> dict[str, bool]:
    """Each folder or link in `folder`, and whether it is a link. Raises unless `folder` can be listed and entered."""
    with os.scandir(f"{folder}/.") as entries:
        return {entry.name: entry.is_symlink() for entry in entries if entry.is_symlink() or entry.is_dir()}


def is_run(folder: Path) -> bool:
    marks = run_folder.config_of(folder), folder / run_folder.METRICS
    return any(map(os.path.lexists, marks)) or bool(run_folder.checkpoints(folder))


def started(run: Path) -> float:
    """When a run was last started, since each start writes its config. 0 if that cannot be told."""
    try:
        return run_folder.config_of(run).stat().st_mtime
    except OSError:
        return 0.0
