"""From a file, folder or glob to files, in an order that is the same on every machine."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gacc.launcher.errors import InputError
from gacc.launcher.io import written
from gacc.recipes.data import cache
from gacc.recipes.data.edition import CURRENT, Edition
from gacc.recipes.data.formats.detection import is_named_as_data
from gacc.recipes.data.sources import splits

_NOT_DATA = re.compile(r"\..*|~\$.*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICENSE)(\.\w+)?", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"_SUCCESS|_(committed|started)_\w+|_(common_|spark_)?metadata|_temporary|dataset_(infos?|dict)\.json"
)
"""What Spark, Dask and `datasets` write beside their rows."""
_BESIDE_A_SAVED_DATASET = re.compile(r"state\.json|cache-\w+\.arrow")
_MEGATRON_INDICES = re.compile(
    r"\w+Dataset_indices|index-cache|.*_indexmap(_.*)?\.npy|[0-9a-f]{32}-\w+Dataset-.*(_index\.npy|description\.txt)"
)
"""What Megatron and its forks cache beside a token file: the order of their own samples."""
_LIST = re.compile(r"\[[^]]{4,}\]")


class Found(NamedTuple):
    files: list[Path]
    left_out: dict[Path, str]
    """The paths that are not read, each with the reason."""


def find(pattern: str, key: str, edition: Edition = CURRENT) -> Found:
    path = Path(pattern)
    left_out: dict[Path, str] = {}
    try:
        if _LIST.fullmatch(pattern) and not path.exists():  # As a glob it would match any name of one letter.
            raise InputError(f"{key} takes one file, folder or glob, not a list: {pattern}. A folder may hold links.")
        tops = [path] if path.exists() else _matches(path)
        wanted = [top for top in tops if top == path or not _is_bookkeeping(top, edition)]
        left_out |= dict.fromkeys(set(tops) - set(wanted), "not data")
        files = sorted({file for top in wanted for file in _files(top, frozenset(), left_out, edition)})
    except OSError as error:
        raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
    if not tops:
        raise InputError(
            f"{key}: no such file or folder, and no file matches it as a glob: {pattern}. "
            "For a Hugging Face dataset, write hf:NAME."
        )
    own = {file for file in written.by_gacc(files) if file.name != path.name}  # One that is asked for by name is read.
    taken = {} if edition.run is None or edition.knows_run_folders else written.before_the_start(own, edition.run)
    left_out |= dict.fromkeys(own - taken.keys(), "written by gacc")
    files = [taken.get(file, file) for file in files if file in taken or file not in own]
    if not files:
        raise InputError(f"{key}: the folder {pattern} is empty. Give one with text files in it.")
    if path.is_dir() and not edition.is_first:
        named = {file.relative_to(path).as_posix(): file for file in files}
        split, others = splits.left_out(named, for_training=key.endswith(".path"))
        left_out |= {named[name]: f"not of the {split} split" for name in others}
        files = [file for file in files if file not in left_out]
    for file in files:
        if not file.is_file():
            raise InputError(f"{key}: {file} is a broken link, a pipe or a device. Give a regular file.")
    return Found(files, left_out)


def _matches(path: Path) -> list[Path]:
    """The paths that match a glob. Folders that exist are taken as typed, so brackets in their names are no pattern."""
    base = next(parent for parent in path.parents if parent.is_dir())
    return [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]  # noqa: PTH207


def holds_data(folder: Path) -> bool:
    """Whether a folder has a file that is named as text, rows or tokens, and is no bookkeeping."""
    return any(is_named_as_data(file) or file.suffix == ".bin" for file in _files(folder, frozenset(), {}, CURRENT))


def _is_bookkeeping(path: Path, edition: Edition) -> bool:
    if edition.is_first:
        return False
    if edition.knows_megatron_cache and _is_megatron_cache(path):
        return True
    if _BESIDE_A_SAVED_DATASET.fullmatch(path.name):
        return path.with_name("dataset_info.json").exists()
    return bool(_BOOKKEEPING.fullmatch(path.name))


def _is_megatron_cache(path: Path) -> bool:
    return bool(_MEGATRON_INDICES.fullmatch(path.name)) or (
        path.name == "cache" and Path(f"{path.parent}.idx").exists()
    )


def _files(top: Path, above: frozenset[Path], left_out: dict[Path, str], edition: Edition) -> Iterator[Path]:
    if not top.is_dir():
        yield top
    elif (real := top.resolve()) not in above:  # A link may lead back up.
        for name in os.listdir(top):  # noqa: PTH208
            if _NOT_DATA.fullmatch(name) or cache.is_entry(top / name) or _is_bookkeeping(top / name, edition):
                left_out[top / name] = "not data"
            else:
                yield from _files(top / name, above | {real}, left_out, edition)
