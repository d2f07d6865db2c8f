"""Chooses a file's format by its name, and refuses to take it for plain text if its first line says otherwise."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fsspec.utils import infer_compression

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import columnar, decoding, delimited, jsonl, plain
from gacc.recipes.data.formats.rows import Advance, Document, Fields, folded

Reader = Callable[[Path, Fields, Advance], Iterator[Document]]

READERS: dict[str, Reader] = {
    "text": plain.read,
    **dict.fromkeys(("jsonl", "json"), jsonl.read),
    **dict.fromkeys(("csv", "tsv"), delimited.read),
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
}
_LEGACY_ENDINGS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_LEGACY_ENDINGS |= {".parquet": "parquet", ".pq": "parquet"}
_ENDINGS = _LEGACY_ENDINGS | {".jl": "jsonl", ".jsonlines": "jsonl", ".ldjson": "jsonl", ".psv": "csv"}
_ENDINGS |= {".parq": "parquet", ".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow", ".ipc": "arrow"}

_NUMBERING = re.compile(r"([-._]\d+|-of-\d+)+$")
_MARKS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_JSON_ROWS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def format_of(path: Path, fields: Fields, for_training: bool) -> str:
    name = path.name.lower()
    if fields.legacy and for_training and infer_compression(name) in (None, "gzip"):
        return _LEGACY_ENDINGS.get(Path(name.removesuffix(".gz")).suffix, "text")
    if named := _ENDINGS.get(ending := _ending(name)):
        return named
    if not fields.legacy and (sniffed := _sniff(path, fields, is_called_text=ending in (".txt", ".md"))):
        raise InputError(
            f"{path}, line 1: the file looks like {sniffed}, and its name does not say so. Set data.format={sniffed} "
            "to read its rows, or data.format=text to train on it as it stands."
        )
    return "text"


def is_named_as_data(path: Path) -> bool:
    """Whether a file's name is that of text or rows. A `.json` may as well be a note on other files."""
    return _ending(path.name.lower()) in {*_ENDINGS, ".txt"} - {".json"}


def _ending(name: str) -> str:
    return Path(_NUMBERING.sub("", Path(name).stem if infer_compression(name) else name)).suffix


def _sniff(path: Path, fields: Fields, is_called_text: bool) -> str | None:
    start = decoding.head(path)
    if b"\0" in start and (marked := next((kind for mark, kind in _MARKS.items() if start.startswith(mark)), None)):
        return marked
    text = start.decode(decoding.encoding_of(start, fields.encoding), errors="replace").lstrip()
    if _JSON_ROWS.match(text) and (not is_called_text or any(f'"{name}"' in text for name in fields.marks())):
        return "jsonl" if text.startswith("{") else "json"
    for kind, separator in ("tsv", "\t"), ("csv", ","), ("csv", ";"):
        names = [name.strip('"\r') for name in text.partition("\n")[0].split(separator)]
        is_header = len(names) > 1 and all(len(name.split()) < 3 and name == name.strip() for name in names)
        if is_header and set(map(folded, fields.marks())) & set(map(folded, names)):
            return kind
    return None
