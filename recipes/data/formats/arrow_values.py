"""The values of Arrow's typed columns, as JSON Lines would hold them."""

import json
from collections.abc import Callable
from typing import Any


def as_json(value: Any, arrow_type: Any, parse: Callable[[Any], Any] = json.loads) -> Any:
    """`parse` reads a value of Arrow's JSON type, which keeps the nulls in it.

    A struct has the keys of every row, so its nulls are left out.
    """
    from pyarrow import types

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return parse(value)
    if types.is_map(arrow_type):
        return {key: as_json(item, arrow_type.item_type, parse) for key, item in dict(value).items()}
    if types.is_struct(arrow_type) and isinstance(value, dict):
        present = {key: item for key, item in value.items() if item is not None}
        return {key: as_json(item, arrow_type.field(key).type, parse) for key, item in present.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [as_json(item, arrow_type.value_type, parse) for item in value]
    return value
