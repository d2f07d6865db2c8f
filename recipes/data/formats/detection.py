"""Chooses a file's format by its name, and refuses to take it for plain text if its first line says otherwise."""

import re
from pathlib import Path

from fsspec.utils import infer_compression

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding
from gacc.recipes.data.formats.readers import FORMATS
from gacc.recipes.data.formats.rows import Fields

_NUMBERING = re.compile(r"([-._]\d+|-of-\d+)+$")
_MAGIC_BYTES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_JSON_ROWS = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SEPARATORS = {"\t": "tsv", ",": "csv", ";": "csv"}


def format_of(path: Path, fields: Fields) -> str:
    if named := named_format(path):
        return named
    if apparent := _apparent_format(path, fields):
        raise InputError(
            f"{path}, line 1: the file looks like {apparent}, and its name does not say so. Set data.format={apparent} "
            "to read its rows, or data.format=text to train on it as it stands."
        )
    return "text"


def named_format(path: Path) -> str | None:
    """The format that a file's ending stands for, if any does."""
    ending = _ending(path)
    for name, format in FORMATS.items():
        if ending in format.endings:
            return name
    return None


def is_named_as_data(path: Path) -> bool:
    """Whether a file's name is that of text or rows. A `.json` does not count, as it is often a note on other files."""
    return _ending(path) == ".txt" or named_format(path) not in (None, "json")


def _ending(path: Path) -> str:
    """The ending in lower case, before any number and compression: `.jsonl` for `a.JSONL.2.gz`."""
    name = path.name.lower()
    if infer_compression(name):
        name = Path(name).stem
    return Path(_NUMBERING.sub("", name)).suffix


def _apparent_format(path: Path, fields: Fields) -> str | None:
    """The format of rows that a file starts like. None if it looks like plain text."""
    start = decoding.head(path)
    for magic, name in _MAGIC_BYTES.items():
        if start.startswith(magic) and b"\0" in start:
            return name
    text = start.decode(decoding.encoding_of(start, fields.encoding), errors="replace").lstrip()
    if _JSON_ROWS.match(text):
        is_called_text = _ending(path) in (".txt", ".md")
        has_field = any(f'"{name}"' in text for name in fields.main_names())
        if has_field or not is_called_text:
            return "jsonl" if text.startswith("{") else "json"
    first_line = text.partition("\n")[0]
    for separator, name in _SEPARATORS.items():
        if _is_header(first_line.split(separator), fields):
            return name
    return None


def _is_header(cells: list[str], fields: Fields) -> bool:
    names = [cell.strip('"\r') for cell in cells]
    is_prose = any(len(name.split()) > 2 or name != name.strip() for name in names)
    return len(names) > 1 and not is_prose and fields.has_main_name(names)
