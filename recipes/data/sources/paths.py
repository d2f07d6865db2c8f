"""From a file, folder or glob to files, in an order that is the same on every machine."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gacc.launcher.errors import InputError
from gacc.launcher.io import written
from gacc.recipes.data import cache
from gacc.recipes.data.edition import Edition
from gacc.recipes.data.formats import tokens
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


class Finder:
    """Finds the files of a path, by one edition's rules on what is data."""

    def __init__(self, edition: Edition) -> None:
        self._edition = edition

    def find(self, pattern: str, key: str) -> Found:
        """The files of the config key `key`. Megatron's index is read with its `.bin`, and is not listed."""
        if self._names_megatron_file(pattern):
            pattern = f"{pattern.removesuffix('.idx')}.bin"
        path = Path(pattern)
        found = self._without_own_files(self._listed(pattern, key), path)
        if not found.files:
            raise InputError(f"{key}: the folder {pattern} is empty. Give one with text files in it.")
        if path.is_dir() and self._edition.knows_dataset_folders:
            found = _one_split(found, path, for_training=key.endswith(".path"))
        for file in found.files:
            if not file.is_file():
                raise InputError(f"{key}: {file} is a broken link, a pipe or a device. Give a regular file.")
        indexes = {tokens.index_of(file) for file in found.files if file.suffix == ".bin"}
        return Found([file for file in found.files if file not in indexes], found.left_out)

    def _listed(self, pattern: str, key: str) -> Found:
        path = Path(pattern)
        files: set[Path] = set()
        left_out: dict[Path, str] = {}
        try:
            if _LIST.fullmatch(pattern) and not path.exists():  # As a glob it would match any name of one letter.
                raise InputError(
                    f"{key} takes one file, folder or glob, not a list: {pattern}. A folder may hold links."
                )
            tops = [path] if path.exists() else _matches(path)
            for top in tops:
                if top != path and self._is_bookkeeping(top):
                    left_out[top] = "not data"
                else:
                    files.update(self._walk(top, frozenset(), left_out))
        except OSError as error:
            raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
        if not tops:
            raise InputError(
                f"{key}: no such file or folder, and no file matches it as a glob: {pattern}. "
                "For a Hugging Face dataset, write hf:NAME."
            )
        return Found(sorted(files), left_out)

    def _walk(self, top: Path, above: frozenset[Path], left_out: dict[Path, str]) -> Iterator[Path]:
        """Yields the files under `top`, and notes in `left_out` those that are no data."""
        if not top.is_dir():
            yield top
            return
        real = top.resolve()
        if real in above:  # A link has led back up.
            return
        for path in top.iterdir():
            if _NOT_DATA.fullmatch(path.name) or cache.is_entry(path) or self._is_bookkeeping(path):
                left_out[path] = "not data"
            else:
                yield from self._walk(path, above | {real}, left_out)

    def _without_own_files(self, found: Found, path: Path) -> Found:
        """Leaves out what gacc wrote, unless `path` names it. A run of an earlier edition keeps those that it read."""
        own = {file for file in written.by_gacc(found.files) if file.name != path.name}
        still_read: dict[Path, Path] = {}
        if self._edition.run is not None and not self._edition.knows_run_folders:
            still_read = written.before_the_start(own, self._edition.run)
        unread = own - still_read.keys()
        files = [still_read.get(file, file) for file in found.files if file not in unread]
        return Found(files, found.left_out | dict.fromkeys(unread, "written by gacc"))

    def _is_bookkeeping(self, path: Path) -> bool:
        if not self._edition.knows_dataset_folders:
            return False
        if self._edition.knows_megatron_cache and _is_megatron_cache(path):
            return True
        if _BESIDE_A_SAVED_DATASET.fullmatch(path.name):
            return path.with_name("dataset_info.json").exists()
        return bool(_BOOKKEEPING.fullmatch(path.name))

    def _names_megatron_file(self, path: str) -> bool:
        """Whether `path` is Megatron's index, or the prefix that Megatron is given and names its cache folder by."""
        prefix = path.removesuffix(".idx")
        if not (Path(f"{prefix}.bin").is_file() and Path(f"{prefix}.idx").is_file()):
            return False
        if self._edition.knows_megatron_cache and Path(prefix).is_dir():
            return prefix != path or not self._holds_data(Path(prefix))
        return not Path(prefix).exists()

    def _holds_data(self, folder: Path) -> bool:
        return any(is_named_as_data(file) or file.suffix == ".bin" for file in self._walk(folder, frozenset(), {}))


def _matches(path: Path) -> list[Path]:
    """The paths that match a glob. Folders that exist are taken as typed, so brackets in their names are no pattern."""
    base = next(parent for parent in path.parents if parent.is_dir())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return [base / name for name in names]


def _one_split(found: Found, folder: Path, for_training: bool) -> Found:
    by_name = {file.relative_to(folder).as_posix(): file for file in found.files}
    split, others = splits.left_out(by_name, for_training)
    left_out = found.left_out | {by_name[name]: f"not of the {split} split" for name in others}
    return Found([file for file in found.files if file not in left_out], left_out)


def _is_megatron_cache(path: Path) -> bool:
    if _MEGATRON_INDICES.fullmatch(path.name):
        return True
    return path.name == "cache" and Path(f"{path.parent}.idx").exists()
