"""Files of text or rows as a source."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.edition import Edition
from gacc.recipes.data.formats.rows import Advance, Document, Fields, folded
from gacc.recipes.data.sources import splits
from gacc.recipes.data.sources.source import reading_key

_REMEMBER_FROM_BYTES = 1 << 24


class _Stamp(NamedTuple):
    """What changes when a file is written to."""

    size: int
    modified_ns: int
    changed_ns: int


class Files:
    def __init__(
        self,
        name: str,
        formats: dict[Path, str],
        left_out: dict[Path, str],
        fields: Fields,
        edition: Edition,
        cache_folder: Path,
    ) -> None:
        self.name = name
        self._formats = formats
        self._left_out = left_out
        self._read = edition.read
        self._fields = {file: replace(fields, partition=_partition(file, fields.label)) for file in formats}
        self._stamps = {file: _stamp(file) for file in formats}
        self.size = sum(stamp.size for stamp in self._stamps.values())
        contents = []
        for file, format in formats.items():
            contents.append((format, reading_key(self._fields[file], edition), _remembered_hash(file, cache_folder)))
        self.digest = cache.digest(contents)

    def describe(self) -> dict[str, str]:
        return describe_files(self._formats, self._left_out)

    def documents(self, advance: Advance) -> Iterator[Document]:
        for file, format in self._formats.items():
            yield from self._read(format, file, self._fields[file], advance)
            if _stamp(file) != self._stamps[file]:
                raise InputError(f"{file} changed while it was read. Run again when it is complete.")


def describe_files(formats: dict[Path, str], left_out: dict[Path, str]) -> dict[str, str]:
    """The summary's lines on the files that are read, by format, and on those left out, by reason."""
    paths = [*formats, *left_out]
    top = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    names = {path: path.absolute().relative_to(top).as_posix() for path in paths}
    lines = {"read": "; ".join(f"{listed}, as {format}" for format, listed in _grouped(formats, names))}
    if splits.splits_of([names[file] for file in formats]):
        lines["read"] += ". By their names, these files are of several splits"
    if left_out:
        lines["left out"] = "; ".join(f"{listed} ({reason})" for reason, listed in _grouped(left_out, names))
    return lines


def _grouped(groups_by_path: dict[Path, str], names: dict[Path, str]) -> list[tuple[str, str]]:
    groups = defaultdict(list)
    for path, group in groups_by_path.items():
        groups[group].append(names[path])
    return [(group, _listed(sorted(groups[group]))) for group in sorted(groups)]


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{len(names):,} files from {names[0]} to {names[-1]}"


def _partition(file: Path, label: str | None) -> str | None:
    """The value in the nearest folder named `label=VALUE`, as Spark and pyarrow write a partition."""
    if not label:
        return None
    for folder in file.absolute().parents:
        name, _, value = folder.name.partition("=")
        if value and folded(name) == folded(label):
            return unquote(value)
    return None


def _stamp(file: Path) -> _Stamp:
    status = file.stat()
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _remembered_hash(file: Path, cache_folder: Path) -> str:
    """The SHA-256 of a file. A large one is hashed by one process, and again only when it has been touched."""
    # It is opened first, so that a file that cannot be read is not reported as a fault of the cache.
    with file.open("rb") as stream:

        def hashed() -> str:
            return hashlib.file_digest(stream, "sha256").hexdigest()

        if file.stat().st_size < _REMEMBER_FROM_BYTES:
            return hashed()
        name = f"contents/{cache.digest(str(file.resolve()), _stamp(file))}"
        entry = cache.entry(cache_folder, name, lambda folder: (folder / "sha256").write_text(hashed()))
        return (entry / "sha256").read_text()
