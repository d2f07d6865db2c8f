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
    runs, seen, others = [], set(), 0
    folders, links = deque([top]), deque[Path]()
    while (folders or links) and others < MAX_FOLDERS:
        folder = (folders or links).popleft()  # Links go last, so that a run has its real name.
        try:
            if (identity := ((status := folder.stat()).st_dev, status.st_ino)) in seen:
                continue
            seen.add(identity)
            with os.scandir(folder) as entries:
                inner = {x.name: x.is_symlink() for x in entries if x.is_symlink() or x.is_dir()}
            is_a_run = is_run(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            runs.append(folder)
            continue
        if is_a_run:
            runs.append(folder)
        others += not is_a_run
        for name, is_link in sorted(inner.items()):
            is_skipped = is_a_run and (name in _PARTS_OF_A_RUN or (is_link and not os.path.isdir(folder / name)))  # noqa: PTH112
            if not (is_skipped or name.startswith(".")):
                (links if is_link else folders).append(folder / name)
    if folders or links:
        log.warning("The search of %s ended after %s folders with no run. Runs may be missing.", top, f"{others:,}")
    return sorted(runs, key=lambda run: (started(run), str(run)), reverse=True)


def is_run(folder: Path) -> bool:
    marks = run_folder.config_of(folder), folder / run_folder.METRICS
    return any(map(os.path.lexists, marks)) or bool(run_folder.checkpoints(folder))


def started(run: Path) -> float:
    """When a run was last started, since each start writes its config. 0 if that cannot be told."""
    try:
        return run_folder.config_of(run).stat().st_mtime
    except OSError:
        return 0.0
