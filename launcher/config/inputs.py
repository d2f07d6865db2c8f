"""The files and folders that a config reads, which nothing that it starts may change."""

import contextlib
import glob
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from gacc.launcher.config import saved
from gacc.launcher.config.latest import CHECKPOINT_KEYS
from gacc.launcher.config.load import flatten, to_dict
from gacc.launcher.config.nodes import Node, PathText
from gacc.launcher.config.schema import TASK_SETTINGS, Config
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import expanded

_MODEL_KEYS = (*TASK_SETTINGS.start_keys, *TASK_SETTINGS.asset_keys)


@dataclass(frozen=True)
class Input:
    key: str
    text: str
    path: Path
    kind: Literal["data", "model", "run", "unknown"]
    """A folder of `data` may hold other things, and a `model` or `run` is read whole. A task's key is `unknown`."""

    def __str__(self) -> str:
        return f"{self.key}={self.text}"

    @cached_property
    def real(self) -> Path:
        return real(self.path)

    @cached_property
    def reached(self) -> set[Path]:
        """The real path, and where the links in it lead."""
        links = _links_below(self.path, set()) if self.kind == "data" else _links_in(self.path)
        return {self.real, *map(real, links)}


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links.


def of(config: Config, folders: Iterable[Path] = (Path(),), needed: Container[str] = ()) -> list[Input]:
    """The inputs that exist, and those of the keys `needed`. A relative path is looked for in each of `folders`."""
    found = []
    for folder in folders:
        for key, text in _named(config):
            if not TASK_SETTINGS.is_input(key, text):
                continue
            path = folder / expanded(text)
            if key in CHECKPOINT_KEYS:
                found.append(Input(key, text, run_folder.named_by(path) or path, "run"))
            elif key in _MODEL_KEYS:
                found.append(Input(key, text, path, "model"))
            elif key.startswith("task."):
                found.append(Input(key, text, path, "unknown"))
            else:
                found += [Input(key, text, match, "data") for match in _matches(folder, text)]
    return [each for each in found if os.path.lexists(each.path) or each.key in needed]


def _named(config: Config) -> Iterator[tuple[str, str]]:
    """Each key that holds a path. Any text among the task's own keys may be one."""
    yield from ((key, text) for key, text in _paths(config, "") if key != "run.dir")
    tree = to_dict(config)
    copies = saved.task_copies(tree)
    own = {key: value for key, value in tree["task"].items() if key not in copies}
    for key, value in flatten(own, "task.").items():
        items = value if isinstance(value, list) else [value]
        yield from ((key, text) for text in items if isinstance(text, str) and text and "\0" not in text)


def _paths(node: Node, prefix: str) -> Iterator[tuple[str, str]]:
    for name, field in type(node).model_fields.items():
        value = getattr(node, name)
        if isinstance(value, str) and _is_path(field.rebuild_annotation()):
            yield prefix + name, value
        elif isinstance(value, Node):
            yield from _paths(value, f"{prefix}{name}.")
        elif isinstance(value, dict):
            for key, entry in value.items():
                if isinstance(entry, Node):
                    yield from _paths(entry, f"{prefix}{name}.{key}.")


def _is_path(kind: Any) -> bool:
    return any(part is get_args(PathText)[-1] or _is_path(part) for part in get_args(kind))


def _matches(folder: Path, text: str) -> list[Path]:
    """The path, or the files that a glob asks for by their own name. Other globs leave gacc's files out."""
    if os.path.lexists(folder / text):
        return [folder / text]
    matches = [folder / name for name in glob.glob(text, root_dir=folder, recursive=True)]  # noqa: PTH207
    return [path for path in matches if path.name == Path(text).name or path.is_symlink()]


def _links_in(folder: Path) -> Iterator[Path]:
    """The links directly in `folder`."""
    return (Path(entry.path) for entry in _entries(folder) if entry.is_symlink())


def _links_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The links at any depth in `folder`. `seen` takes the folders that have been listed, since links may loop."""
    for entry in _entries(folder):
        if entry.is_symlink():
            yield Path(entry.path)
        if entry.name.startswith(".") or not os.path.isdir(entry):  # noqa: PTH112
            continue
        inner = real(Path(entry.path))
        if inner not in seen:
            seen.add(inner)
            yield from _links_below(inner, seen)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries
