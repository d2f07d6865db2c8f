"""Where a run's relative paths lead, whichever folder a later command is given in."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded

RECORD = "tokenizer/settings.json"
"""The file in a run folder that holds, under `KEY`, what `resolved` gave when the run started."""
KEY = "paths"


def resolved(names: Iterable[str], run_dir: Path | None) -> dict[str, str]:
    """The real path of each of `names` that is a relative path and exists."""
    real_paths = {}
    for name in names:
        if expanded(name).is_absolute():
            continue
        path = find(name, run_dir)
        if _exists(path):
            real_paths[name] = str(path.resolve())
    return real_paths


def find(name: str, run_dir: Path | None) -> Path:
    """The path that `name` stands for in a run. It need not exist.

    Once a run has a checkpoint, that is where the name led at its start. If nothing is there, as after the whole
    project has moved, the name is tried from the current folder, and then from the run's own working directories.
    """
    here = expanded(name)
    if run_dir is None or here.is_absolute():
        return here
    at_start = _recorded(run_dir).get(name)
    recorded = [] if at_start is None else [Path(at_start)]
    if not run_folder.checkpoints(run_dir):
        places = [here, *recorded]
    elif pin(name, run_dir).exists():  # It is a hub name.
        places = [here]
    else:
        projects = [folder for folder in run_folder.modules(run_dir) if run_dir.resolve().is_relative_to(folder)]
        places = [*recorded, here, *(folder / name for folder in projects)]
    for place in places:
        if _exists(place):
            return place
    return Path(at_start) if at_start else here


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this is false for a path that cannot be looked up."""
    return os.path.exists(path)  # noqa: PTH110


def pin(name: str, run_dir: Path) -> Path:
    """The file that holds the commit from which a run takes the files of a hub name."""
    return run_dir / "revisions" / name.replace("/", "--")


def _recorded(run_dir: Path) -> dict[str, str]:
    try:
        return dict(json.loads((run_dir / RECORD).read_bytes())[KEY])
    except (OSError, ValueError, KeyError, TypeError):  # Older runs have none. `RunAssets` reports damage.
        return {}
