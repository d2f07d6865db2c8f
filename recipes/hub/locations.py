"""Where a run's relative paths lead, whichever folder a later command is given in."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded

RECORD, KEY = "tokenizer/settings.json", "paths"
"""The file in a run folder, and its key, that hold what `resolved` gave when the run started."""


def resolved(names: Iterable[str], run_dir: Path | None) -> dict[str, str]:
    """The real path of each of `names` that is a relative path and exists."""
    paths = {name: find(name, run_dir) for name in names if not expanded(name).is_absolute()}
    return {name: str(path.resolve()) for name, path in paths.items() if os.path.exists(path)}  # noqa: PTH110


def find(name: str, run_dir: Path | None) -> Path:
    """The path that `name` stands for in a run. It need not exist.

    Once a run has weights, that is where the name led at its start. If nothing is there, as after the whole project
    has moved, the name is tried from here, and then from a working directory of the run's that the run lies in.
    """
    here = expanded(name)
    if run_dir is None or here.is_absolute():
        return here
    first = _recorded(run_dir).get(name)
    recorded = [] if first is None else [Path(first)]
    if not run_folder.checkpoints(run_dir):
        places = [here, *recorded]
    elif pin(name, run_dir).exists():
        places = [here]
    else:
        projects = [folder for folder in run_folder.modules(run_dir) if run_dir.resolve().is_relative_to(folder)]
        places = [*recorded, here, *(folder / name for folder in projects)]
    return next(filter(os.path.exists, places), Path(first or here))


def pin(name: str, run_dir: Path) -> Path:
    """The file that holds the commit which a run takes a hub name's files from."""
    return run_dir / "revisions" / name.replace("/", "--")


def _recorded(run_dir: Path) -> dict[str, str]:
    try:
        return dict(json.loads((run_dir / RECORD).read_bytes())[KEY])
    except (OSError, ValueError, KeyError, TypeError):  # A release recorded none. `RunAssets` reports damage.
        return {}
