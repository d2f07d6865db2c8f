"""Completing a key=value word, a path or a run's name. Hydra is left out, so that answers come sooner."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from gacc import conf
from gacc.launcher.config import keys
from gacc.launcher.config.latest import CHECKPOINT_KEYS, LATEST, RUN_KEYS, Latest, is_latest
from gacc.launcher.config.nodes import PathText
from gacc.launcher.io import run_folder, run_search
from gacc.launcher.io.files import expanded

_SHIPPED = Path(conf.__file__).parent


def overrides(word: str, config_dirs: Sequence[str]) -> Iterator[str]:
    """Overrides that may begin with `word`. One that is not whole yet ends in `.`, `=` or `/`."""
    files: list[Path] = []
    for folder in (*map(expanded, config_dirs), _SHIPPED):
        files += folder.glob("*/*.yaml")
    head, has_value, value = word.partition("=")
    key = head.lstrip("+~")
    sign = head.removesuffix(key)
    if has_value:
        earlier, comma, last = value.rpartition(",")  # A sweep lists several.
        group_choices = [path.stem for path in files if path.parent.name == key]
        for choice in group_choices or _values(key, last):
            yield f"{head}={earlier}{comma}{choice}"
        return
    yield from _groups({path.parent.name for path in files}, sign, key)
    if key or not sign:
        yield from (sign + each for each in _keys(key))


def _groups(groups: set[str], sign: str, key: str) -> Iterator[str]:
    for group in groups:
        needs_plus = group == "recipe" or not (_SHIPPED / group).is_dir()
        if needs_plus:
            yield f"+{group}="
        is_recipe_typed = group == "recipe" and bool(key)  # `recipe=` works too, once the user has begun it.
        if not sign and (is_recipe_typed or not needs_plus):
            yield f"{group}="


def _keys(key: str) -> Iterator[str]:
    """The schema's keys, cut after as many dotted parts as the typed `key` has."""
    depth = key.count(".") + 1
    for name, _, _ in keys.walk():
        parts = _named_as(name, key).split(".")
        if keys.ANY_NAME not in parts:
            ending = "." if len(parts) > depth else "="
            yield ".".join(parts[:depth]) + ending


def paths(word: str, folders_only: bool = False) -> Iterator[str]:
    """The entries of the folder that `word` is in. A folder ends in `/`."""
    above, slash, name = word.rpartition("/")
    return _entries(expanded(above + slash), above + slash, name, folders_only)


def runs(word: str) -> Iterator[str]:
    """`latest`, the runs under `runs/`, and the folders on the way to any other run or checkpoint."""
    above, slash, name = word.rpartition("/")
    if not slash:
        yield from (LATEST, *map(str, run_search.find(Path(run_folder.RUNS))))
    folder = expanded(above + slash)
    if is_latest(above):
        folder = Latest().path(above)
    for entry in _entries(folder, above + slash, name, folders_only=True):
        path = folder / Path(entry).name
        is_whole = run_search.is_run(path) or (folder.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name))
        yield entry.removesuffix("/") if is_whole else entry


def _entries(folder: Path, typed: str, start: str, folders_only: bool) -> Iterator[str]:
    for path in folder.iterdir():
        if path.name.startswith(start) and (start or not path.name.startswith(".")):
            if os.path.isdir(path):  # noqa: PTH112  (pathlib raises where access is denied)
                yield f"{typed}{path.name}/"
            elif not folders_only:
                yield typed + path.name


def _named_as(name: str, key: str) -> str:
    """A key of the schema, with the name that the typed `key` gives to the entry of a collection."""
    typed = dict(enumerate(key.split(".")[:-1]))
    return ".".join(typed.get(i, part) if part == keys.ANY_NAME else part for i, part in enumerate(name.split(".")))


def _values(key: str, word: str) -> Iterator[str]:
    if key in RUN_KEYS:
        yield from runs(word)
    if key in ("run.dir", *CHECKPOINT_KEYS):
        return
    for name, _, field in keys.walk():
        if _named_as(name, key) == key:
            yield from _literals(field.annotation)
            if PathText in get_args(field.annotation) or get_args(PathText)[-1] in field.metadata:
                yield from paths(word, folders_only=key.endswith("_dir"))


def _literals(kind: Any) -> list[str]:
    if kind is bool:
        return ["true", "false"]
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    if get_origin(kind) is dict:
        return []
    return [value for inner in get_args(kind) for value in _literals(inner)]
