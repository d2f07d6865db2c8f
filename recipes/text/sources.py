"""Where documents come from: files, a Hugging Face dataset or the demo text."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, Protocol

from gacc.launcher.config import schema
from gacc.launcher.errors import InputError
from gacc.recipes.text import cache, paths
from gacc.recipes.text.demo import demo_text
from gacc.recipes.text.formats import delimited, jsonl, parquet, plain
from gacc.recipes.text.formats.rows import Advance, Document, Fields
from gacc.recipes.text.hub_dataset import PREFIX, HubDataset

Split = Literal["train", "eval"]
Reader = Callable[[Path, Fields, Advance], Iterator[Document]]

_READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl.read),
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.read),
    **dict.fromkeys((".parquet", ".pq"), parquet.read),
}
_REMEMBER_FROM_BYTES = 1 << 24


class Source(Protocol):
    name: str
    """For messages."""
    size: int
    """In the units that `documents` reports its progress in."""
    digest: str
    """Of the content, and of how it is read."""

    def documents(self, advance: Advance) -> Iterator[Document]: ...


def open_source(data: schema.Data, split: Split, fields: Fields) -> Source:
    key, path = ("data.path", data.path) if split == "train" else ("data.eval_path", data.eval_path)
    if path is None:
        if fields != Fields("text"):
            raise InputError(f"data.path is not set. Give rows with the fields {', '.join(fields.wanted().values())}.")
        return Demo()
    if path.startswith(PREFIX):
        return HubDataset(path, key, fields)
    files = paths.find(path, key)
    if split == "train" and data.eval_path is not None and not data.eval_path.startswith(PREFIX):
        # The evaluation file often lies in the training folder.
        held_out = {file.resolve() for file in paths.find(data.eval_path, "data.eval_path")}
        files = [file for file in files if file.resolve() not in held_out] or files
    if split == "train" and fields.text != "text" and all(_reader(file) is plain.read for file in files):
        raise InputError(
            f"data.text_field={fields.text}, but {path} is read as plain text, which has no fields. "
            f"Files of rows end in {', '.join(_READERS)}."
        )
    return Files(f"{key}: {path}", files, fields, cache.folder(data.cache_dir))


class Demo:
    name = "The demo text"

    def __init__(self) -> None:
        self._text = demo_text()
        self.size = len(self._text)
        self.digest = cache.digest(self._text)

    def documents(self, advance: Advance) -> Iterator[Document]:
        advance(self.size)
        yield Document((self._text,), None, self.name)


class Files:
    def __init__(self, name: str, files: list[Path], fields: Fields, cache_folder: Path) -> None:
        self.name, self._fields = name, fields
        try:
            self._stamps = {file: _stamp(file) for file in files}
            contents = [(_reader(file).__module__, _content(file, cache_folder)) for file in files]
        except OSError as error:
            raise InputError(f"{name}: cannot read {error.filename}: {error.strerror}.") from None
        self.size = sum(stamp[0] for stamp in self._stamps.values())
        self.digest = cache.digest(contents, fields)

    def documents(self, advance: Advance) -> Iterator[Document]:
        for file, stamp in self._stamps.items():
            yield from _reader(file)(file, self._fields, advance)
            if _stamp(file) != stamp:
                raise InputError(f"{file} changed while it was read. Run again when it is complete.")


def _reader(file: Path) -> Reader:
    return _READERS.get(Path(file.name.lower().removesuffix(".gz")).suffix, plain.read)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content(file: Path, cache_folder: Path) -> str:
    """A large file is hashed by one process, and again only when it has been touched."""
    with file.open("rb") as stream:

        def hashed() -> str:
            return hashlib.file_digest(stream, "sha256").hexdigest()

        if file.stat().st_size < _REMEMBER_FROM_BYTES:
            return hashed()
        name = f"hashes/{cache.digest(str(file.resolve()), _stamp(file))}"
        entry = cache.entry(cache_folder, name, lambda folder: (folder / "sha256").write_text(hashed()))
        return (entry / "sha256").read_text()
