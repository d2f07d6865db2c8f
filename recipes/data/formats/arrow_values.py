"""The values of typed columns, as JSON Lines would hold them."""

import json
from collections.abc import Callable
from typing import Any


def as_json(value: Any, kind: Any, parse: Callable[[Any], Any] = json.loads) -> Any:
    """A value of the Arrow type `kind`. `parse` reads one of Arrow's JSON type, which keeps the nulls in it.

    A struct has the keys of every row, so its nulls are left out.
    """
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse(value)
    if types.is_map(kind):
        return {key: as_json(item, kind.item_type, parse) for key, item in dict(value).items()}
    if types.is_struct(kind) and isinstance(value, dict):
        return {key: as_json(item, kind.field(key).type, parse) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_json(item, kind.value_type, parse) for item in value]
    return value
