"""Checking the `model` and `data` keys that a task is given. They may come from Python, and not from a config."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from gacc.launcher.config.nodes import Node
from gacc.launcher.errors import InputError

NodeT = TypeVar("NodeT", bound=Node)


def validated(node: type[NodeT], values: Mapping[str, Any], section: str) -> NodeT:
    try:
        return node.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([section, *map(str, first["loc"][:1])])
        valid = ", ".join(node.model_fields)
        raise InputError(f"{key}={first['input']!r}: {first['msg']}. {section} has the keys {valid}.") from None
