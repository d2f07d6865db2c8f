"""JSON rows: an object on each line, or one array of them."""

import json
from collections.abc import Iterator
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
    with closing(decoding.texts(path, lambda _: None, fields.encoding)) as texts:
        is_array = next(filter(None, (text.lstrip() for text in texts)), "").startswith("[")
    rows = (
        Array(decoding.texts(path, advance, fields.encoding), path, _DECODER)
        if is_array
        else _lines(path, fields, advance)
    )
    for where, row, text in rows:
        if not isinstance(row, dict):
            raise InputError(
                f'{where}: a JSON value that is not an object. Each row must be one, such as {{"text": "..."}}.'
            )
        if text.count("[") + text.count("{") > MAX_NESTING and _is_deep(row):
            raise too_deep(where)
        keys = list(row)
        names = [keys[place] for place in fields.find(keys, where)]
        yield fields.document([row[name] for name in names], where, names=names, kind="objects")


def _lines(path: Path, fields: Fields, advance: Advance) -> Iterator[tuple[str, Any, str]]:
    for number, line in decoding.lines(path, advance, fields.encoding):
        if line and not line.isspace():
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


def _is_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (nests := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    return True
