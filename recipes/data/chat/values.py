"""The values of a row's fields, which tables and some data sets hold as text."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.formats.rows import folded, short

_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids|uuid|hash|name|type|index|at|time|timestamp|date|url|count|version|status|score|model|source)"
    r"|role|from|author|speaker|user|agent|lang|language|locale|country|state|hashed_ip|finish_reason|stop_reason"
    r"|category|split|created|channel|recipient|signature|format|system_fingerprint|metadata|meta|header|usage"
)
_SETTING = re.compile(r"[\w.:/-]{0,40}", re.ASCII)


def is_bookkeeping(field: Any) -> bool:
    """Whether a field identifies or describes a turn, so that no model is meant to read it."""
    return bool(_BOOKKEEPING.fullmatch(folded(str(field))))


def is_setting(text: str) -> bool:
    """Whether a text is one short word, such as the `high` of `reasoning_effort: high`."""
    return bool(_SETTING.fullmatch(text))


def strings(value: Any) -> Iterator[str]:
    """The texts within a value, stripped, without those of bookkeeping fields."""
    if isinstance(value, dict):
        value = [item for field, item in value.items() if not is_bookkeeping(field)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from strings(item)
    elif isinstance(value, str) and value.strip():
        yield value.strip()


def as_text(value: Any, what: str) -> str:
    if type(value) in (int, float) and not is_nan(value):  # An answer such as 42 may be saved as a number.
        return str(value)
    if not isinstance(value, str):
        raise Refused(f"its {what} is {short(value)}, not text")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    found = parsed(value)
    if found is None or value == "":
        return []
    if not isinstance(found, list):
        raise Refused(f"its {what} is {short(value)}, not a list")
    return found


def is_nan(value: Any) -> bool:
    """Data frames write NaN for an empty cell."""
    return isinstance(value, float) and value != value


def parsed(value: Any) -> Any:
    """The value that a text spells in JSON, or in Python as pandas writes it. Else the text."""
    if not isinstance(value, str):
        return value
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value
