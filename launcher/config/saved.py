"""The config that a run folder keeps, and where the user's own modules were when it was written."""

import json
from pathlib import Path

from gacc.launcher.config import load, plugins
from gacc.launcher.config.schema import Config
from gacc.launcher.files import write_atomically

CONFIG = "config.yaml"
MODULES = "modules.json"


def record_modules(folder: Path) -> None:
    write_atomically(folder / MODULES, json.dumps(list(map(str, plugins.module_folders())), indent=2) + "\n")


def restore_modules(folder: Path) -> None:
    """Make the run's own classes importable again. Folders named on this command line come first."""
    try:
        paths = list(map(Path, json.loads((folder / MODULES).read_bytes())))
    except (OSError, ValueError, TypeError):
        return  # If a class is then missing, that error says how to supply it.
    for path in paths:
        plugins.make_importable(path)


def read(folder: Path) -> Config:
    """A run's config as it stands, ready to build from. `Composer.compose` applies overrides to one."""
    restore_modules(folder)
    return load.read(folder / CONFIG)
