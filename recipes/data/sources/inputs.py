"""Where documents come from: files, a Hugging Face dataset or the demo text. Or token files, in their place."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.edition import CURRENT, Edition
from gacc.recipes.data.formats import tokens
from gacc.recipes.data.formats.detection import READERS, format_of, is_named_as_data
from gacc.recipes.data.formats.rows import Advance, Document, Fields, folded
from gacc.recipes.data.sources import paths, splits
from gacc.recipes.data.sources.demo import demo_text
from gacc.recipes.data.sources.hub_dataset import PREFIX, HubDataset, local_files
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.settings import Data, named_paths, sections

_REMEMBER_FROM_BYTES = 1 << 24
_PACKED_TOKENS = re.compile(r"\.(bin|npy)\.(gz|zst|xz|bz2)$|\.npz$", re.IGNORECASE)


def open_source(
    data: Data, split: Split, fields: Fields, edition: Edition, section: str = "data", mix: Data | None = None
) -> Source:
    """Opens a path of the keys in `section`. For a source of a mix, `mix` has the keys that all its sources share."""
    key, path = (f"{section}.path", data.path) if split == "train" else (f"{section}.eval_path", data.eval_path)
    if path is None:
        if fields.wanted() != Fields("text").wanted():
            raise InputError(f"data.path is not set. Give rows with the fields {', '.join(fields.wanted().values())}.")
        return Demo()
    shared = mix or Data()
    if path.startswith(PREFIX):
        if split == "train" and (files := _files_of(path, key, edition)):
            files, left_out = _without_eval_files(files, data, section, shared, edition)
            if left_out:
                return HubDataset(path, key, fields, files, _describe({}, left_out))
        return HubDataset(path, key, fields)
    files, left_out = _find(path, key, edition)
    if split == "train":
        files, evaluated = _without_eval_files(files, data, section, shared, edition)
        left_out |= evaluated
    try:
        if chosen := _token_files(files, data, f"{key}: {path}"):
            found = [tokens.locate(file, data.token_dtype, f"{section}.token_dtype") for file in chosen]
            named = {file.path: f"{file.kind} tokens of {file.dtype.name}" for file in found}
            left_out |= dict.fromkeys(set(files) - set(chosen), "not tokens")
            return TokenFiles(f"{key}: {path}", found, _describe(named, left_out))
        formats = {file: data.format or format_of(file, fields, for_training=split == "train") for file in files}
        source = Files(f"{key}: {path}", formats, left_out, fields, cache.folder(data.cache_dir))
    except OSError as error:
        raise InputError(f"{key}: {path}: cannot read {error.filename}: {error.strerror}.") from None
    kinds = set(source.formats.values())  # A shared key may be meant for another source.
    if split == "train" and fields.text not in ("text", shared.text_field) and kinds == {"text"}:
        raise InputError(
            f"{section}.text_field={fields.text}, but {path} is read as plain text, which has no fields. "
            "For rows, give the files an ending such as .jsonl or .csv, or set data.format."
        )
    if data.encoding != shared.encoding and not data.eval_path and kinds <= {"parquet", "arrow"}:
        raise InputError(
            f"{section}.encoding={data.encoding}, but {path} is Parquet or Arrow, which is UTF-8. Leave it out."
        )
    return source


def _without_eval_files(files: list[Path], data: Data, section: str, shared: Data, edition: Edition) -> paths.Found:
    """Leaves out of a training source the files of every `eval_path`, which often lie in its folder.

    Only a source whose own `eval_path`, or `data.eval_path`, names just its files is scored on what it trains on.
    """
    own = {"data.eval_path": shared.eval_path, f"{section}.eval_path": data.eval_path}
    peers = sections(shared) if edition.keeps_held_out_apart else {}
    others = {f"{name}.eval_path": node.eval_path for name, node in peers.items() if node.eval_path not in own.values()}
    must_differ = edition.keeps_held_out_apart and getattr(peers.get(section), "weight", 1) > 0
    left_out: dict[Path, str] = {}
    for key, path in (*others.items(), *own.items()):
        if path is None or not (evaluated := {file.resolve() for file in _files_of(path, key, edition)}):
            continue
        if rest := [file for file in files if file.resolve() not in evaluated]:
            left_out |= dict.fromkeys(set(files) - set(rest), f"in {key}")
            files = rest
        elif must_differ and (key not in own or evaluated != {file.resolve() for file in (*files, *left_out)}):
            raise InputError(
                f"{section}.path={data.path} has only files that {key}={path} evaluates on, so it would train on "
                "held-out data. Name other files in one of the two."
            )
    return paths.Found(files, left_out)


def _files_of(path: str, key: str, edition: Edition) -> list[Path]:
    """The files that a path reads, as far as training and evaluation are kept apart by them."""
    if not path.startswith(PREFIX):
        return _find(path, key, edition).files
    return local_files(path, key) if edition.keeps_held_out_apart else []


def _names_megatron_file(path: str, edition: Edition) -> bool:
    """Whether `path` is Megatron's index, or the prefix that Megatron is given, which also names its cache folder."""
    stem = path.removesuffix(".idx")
    if not all(Path(f"{stem}.{end}").is_file() for end in ("bin", "idx")):
        return False
    if edition.knows_megatron_cache and Path(stem).is_dir():
        return stem != path or not paths.holds_data(Path(stem))
    return not Path(stem).exists()


def _find(path: str, key: str, edition: Edition) -> paths.Found:
    if _names_megatron_file(path, edition):
        path = f"{path.removesuffix('.idx')}.bin"
    files, left_out = paths.find(path, key, edition)
    indexes = {tokens.index_of(file) for file in files if file.suffix == ".bin"}
    return paths.Found([file for file in files if file not in indexes], left_out)


def _token_files(files: list[Path], data: Data, name: str) -> list[Path]:
    """The files that hold token ids. Scripts and notes of a tenth of their size may lie beside them, but no text."""
    if data.format:
        return files if data.format == "tokens" else []
    if packed := next((file for file in files if _PACKED_TOKENS.search(file.name)), None):
        raise InputError(f"{name}: {packed} is compressed, and token files are read in place. Unpack it.")
    chosen = [file for file in files if tokens.is_token_file(file, data.token_dtype is not None)]
    others = {file: file.stat().st_size for file in set(files) - set(chosen)} if chosen else {}
    are_notes = 10 * sum(others.values()) < sum(file.stat().st_size for file in chosen)
    if text := min((file for file in others if is_named_as_data(file) or not are_notes), default=None):
        raise InputError(
            f"{name} has both token files, such as {chosen[0]}, and text, such as {text}. Name the files of one kind, "
            "by a glob if they are several, or give each kind a source in data.mix."
        )
    return chosen


def is_quick_to_read(data: Data, most_bytes: int) -> bool:
    """Whether all the data is in files on this machine: token files, and at most this much text."""
    try:
        files = {file for path in named_paths(data) for file in _find(path, "data", CURRENT).files}
        text = [file for file in files if not tokens.is_token_file(file, data.token_dtype is not None)]
        return bool(files) and sum(file.stat().st_size for file in text) <= most_bytes
    except (InputError, OSError):
        return False


class Demo:
    name = "The demo text"

    def __init__(self) -> None:
        self._text = demo_text()
        self.size = len(self._text)
        self.digest = cache.digest(self._text)

    def describe(self) -> dict[str, str]:
        return {}

    def documents(self, advance: Advance) -> Iterator[Document]:
        advance(self.size)
        yield Document((self._text,), None, self.name)


class Files:
    def __init__(
        self, name: str, formats: dict[Path, str], left_out: dict[Path, str], fields: Fields, cache_folder: Path
    ) -> None:
        self.name, self.formats, self._left_out = name, formats, left_out
        self._fields = {file: fields._replace(partition=_partition(file, fields.label)) for file in formats}
        self._stamps = {file: _stamp(file) for file in formats}
        contents = [(formats[file], self._fields[file].cache_key(), _content(file, cache_folder)) for file in formats]
        self.size = sum(stamp[0] for stamp in self._stamps.values())
        self.digest = cache.digest(contents)

    def describe(self) -> dict[str, str]:
        return _describe(self.formats, self._left_out)

    def documents(self, advance: Advance) -> Iterator[Document]:
        for file, stamp in self._stamps.items():
            yield from READERS[self.formats[file]](file, self._fields[file], advance)
            if _stamp(file) != stamp:
                raise InputError(f"{file} changed while it was read. Run again when it is complete.")


def _describe(formats: dict[Path, str], left_out: dict[Path, str]) -> dict[str, str]:
    top = Path(os.path.commonpath([path.absolute().parent for path in (*formats, *left_out)]))
    names = {path: path.absolute().relative_to(top).as_posix() for path in (*formats, *left_out)}

    def grouped(paths: dict[Path, str], form: str) -> str:
        groups = {kind: sorted(names[path] for path in paths if paths[path] == kind) for kind in set(paths.values())}
        return "; ".join(form.format(kind=kind, names=_listed(group)) for kind, group in sorted(groups.items()))

    lines = {"read": grouped(formats, "{names}, as {kind}")}
    if splits.splits_of([names[file] for file in formats]):
        lines["read"] += ". By their names, these files are of several splits"
    return lines | ({"left out": grouped(left_out, "{names} ({kind})")} if left_out else {})


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{len(names):,} files from {names[0]} to {names[-1]}"


def _partition(file: Path, label: str | None) -> str | None:
    """The value in the nearest folder named `label=VALUE`, as Spark and pyarrow write a partition."""
    pairs = (folder.name.partition("=") for folder in file.absolute().parents)
    return next((unquote(value) for name, _, value in pairs if label and value and folded(name) == folded(label)), None)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content(file: Path, cache_folder: Path) -> str:
    """The SHA-256 of a file. A large one is hashed by one process, and again only when it has been touched."""
    with file.open("rb") as stream:

        def hashed() -> str:
            return hashlib.file_digest(stream, "sha256").hexdigest()

        if file.stat().st_size < _REMEMBER_FROM_BYTES:
            return hashed()
        name = f"contents/{cache.digest(str(file.resolve()), _stamp(file))}"
        entry = cache.entry(cache_folder, name, lambda folder: (folder / "sha256").write_text(hashed()))
        return (entry / "sha256").read_text()
