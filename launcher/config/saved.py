"""A run's saved config as a plain tree. It is not validated, so that of any version of gacc can be looked at."""

import stat
from pathlib import Path

import yaml

from gacc.launcher.config import keys
from gacc.launcher.config.load import Tree
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder

_MAX_BYTES = 4 << 20


class _QuickLoader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml's parser, which hundreds of runs need, under Python's composer, which deep nesting cannot crash."""

    def __init__(self, text: bytes) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)


def read(run: Path) -> Tree:
    """The config of a run folder. The error for a damaged one is a few words, which name the file but not the run."""
    try:
        path = run_folder.config_of(run)
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{run_folder.CONFIG} is not a file")
        with path.open("rb") as file:
            tree = yaml.load(file.read(_MAX_BYTES).removesuffix(b"\x1a"), _QuickLoader)
    except OSError as error:
        raise InputError(f"{run_folder.CONFIG} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"{run_folder.CONFIG} is not valid YAML") from None
    if not isinstance(value(tree, f"task.{keys.TARGET}"), str):
        raise InputError(f"{run_folder.CONFIG} {'is empty' if tree is None else 'names no task'}")
    assert isinstance(tree, dict)
    return tree


def value(tree: object, key: str) -> object:
    """The value of a dotted key, or None."""
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def task_copies(tree: Tree) -> dict[str, str]:
    """Each argument of the task that is a copy of the section `model` or `data`, with that section's name."""
    task = tree.get("task")
    if not isinstance(task, dict):
        return {}
    copies = {}
    for key, argument in task.items():
        for name in ("model", "data"):
            if isinstance(argument, dict) and argument == tree.get(name):
                copies[key] = name
    return copies
