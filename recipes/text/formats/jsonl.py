"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.text.formats import decoding
from gacc.recipes.text.formats.rows import MOST_NESTING, Advance, Document, Fields

_DECODER = json.JSONDecoder(strict=False)  # A tab typed inside a string is harmless.
_FIX = 'Each line must be one whole JSON object, such as {"text": "..."}.'


def read(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    for number, line in decoding.lines(path, advance):
        if line and not line.isspace():
            where = f"{path}, line {number}"
            row = _parse(line, where)
            names = list(row)
            yield fields.document([row[names[place]] for place in fields.find(names, where)], where)


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
        is_deep = line.count("[") + line.count("{") > MOST_NESTING and _is_deep(row)
    except RecursionError:
        is_deep = True
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise _not_an_object(line, where, f"broken JSON ({cause})") from None
    if is_deep:
        raise InputError(f"{where}: lists and objects nest more than {MOST_NESTING} deep. Remove the row.")
    if not isinstance(row, dict):
        raise _not_an_object(line, where, "a JSON value that is not an object")
    return row


def _not_an_object(line: str, where: str, cause: str) -> InputError:
    convert = {"[": " To convert a JSON array: jq -c '.[]' FILE", "{": " To undo indentation: jq -c . FILE"}
    hint = convert["["] if line.lstrip().startswith("[") else convert.get(line.strip(), "")
    return InputError(f"{where}: {cause}. {_FIX}{hint}")


def _is_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        if not (nests := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
    return True
