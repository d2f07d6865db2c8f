"""JSON rows: an object on each line, or one array of them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding
from gacc.recipes.data.formats.json_array import Array
from gacc.recipes.data.formats.rows import MAX_NESTING, Advance, Document, Fields, too_deep

_DECODER = json.JSONDecoder(strict=False)  # A tab typed inside a string is harmless.
_FIX = 'Each line must be one whole JSON object, such as {"text": "..."}.'


def read(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    rows: Iterable[tuple[str, Any, str]]
    if _is_array(path, fields.encoding):
        rows = Array(decoding.texts(path, advance, fields.encoding), path, _DECODER)
    else:
        rows = _lines(path, fields, advance)
    for where, row, text in rows:
        if not isinstance(row, dict):
            raise InputError(
                f'{where}: a JSON value that is not an object. Each row must be one, such as {{"text": "..."}}.'
            )
        if text.count("[") + text.count("{") > MAX_NESTING and _is_deep(row):
            raise too_deep(where)
        keys = list(row)
        names = [keys[place] for place in fields.find(keys, where)]
        yield fields.document([row[name] for name in names], where, names=names, storage="objects")


def _is_array(path: Path, encoding: str | None) -> bool:
    with closing(decoding.texts(path, lambda _: None, encoding)) as texts:
        for text in texts:
            if not text.isspace():
                return text.lstrip().startswith("[")
    return False


def _lines(path: Path, fields: Fields, advance: Advance) -> Iterator[tuple[str, Any, str]]:
    """Each row's place for messages, its value and its text."""
    for number, line in decoding.lines(path, advance, fields.encoding):
        if not line or line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            row = _DECODER.decode(line)
        except RecursionError:
            raise too_deep(where) from None
        except ValueError as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
            hint = " To undo indentation: jq -c . FILE" if line.strip() == "{" else ""
            raise InputError(f"{where}: broken JSON ({cause}). {_FIX}{hint}") from None
        yield where, row, line


def _is_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for container in level:
            children.extend(container.values() if isinstance(container, dict) else container)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
