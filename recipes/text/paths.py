"""From a file, folder or glob to files, in an order that is the same on every machine."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError

_NOT_DATA = re.compile(r"\..*|~\$.*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICENSE)(\.\w+)?", re.IGNORECASE)
_LIST = re.compile(r"\[[^]]{4,}\]")


def find(pattern: str, key: str) -> list[Path]:
    path = Path(pattern)
    try:
        if _LIST.fullmatch(pattern) and not path.exists():  # As a glob it would match any name of one letter.
            raise InputError(f"{key} takes one file, folder or glob, not a list: {pattern}. A folder may hold links.")
        tops = [path] if path.exists() else _matches(path)
        files = sorted({file for top in tops for file in _files(top, frozenset())})
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if not tops:
        raise InputError(
            f"{key}: no such file or folder, and no file matches it as a glob: {pattern}. "
            "For a Hugging Face dataset, write hf:NAME."
        )
    if not files:
        raise InputError(f"{key}: the folder {pattern} is empty. Give one with text files in it.")
    for file in files:
        if not file.is_file():
            raise InputError(f"{key}: {file} is a broken link, a pipe or a device. Give a regular file.")
    return files


def _matches(path: Path) -> list[Path]:
    """The folders that exist are taken as typed, so brackets in their names are not a pattern."""
    base = next(parent for parent in path.parents if parent.is_dir())
    return [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]  # noqa: PTH207


def _files(top: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not top.is_dir():
        yield top
    elif (real := top.resolve()) not in above:  # A link may lead back up.
        for name in os.listdir(top):  # noqa: PTH208
            if not _NOT_DATA.fullmatch(name):
                yield from _files(top / name, above | {real})
