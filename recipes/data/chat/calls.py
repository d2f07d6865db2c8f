"""Tools and calls of them, from the ways in which data sets save them to the form of OpenAI's API."""

from collections.abc import Collection
from typing import Any

from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.values import is_bookkeeping, parsed
from gacc.recipes.data.formats.rows import short

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def served_call(given: Any, turn_name: str) -> dict[str, Any]:
    """A call with its arguments as an object, under `arguments`."""
    call = _wrapped(given, f"a tool call of {turn_name}", beside=("id", "index"))
    function = call["function"]
    key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
    arguments = function.get(key)
    if isinstance(arguments, str):
        arguments = parsed(arguments.strip())
    if not arguments:
        arguments = {}
        for other, value in function.items():
            if other != key and value and not is_bookkeeping(other):
                raise Refused(f"{turn_name} has a tool call with `{other}` and no `arguments`")
    if not isinstance(arguments, dict):
        raise Refused(f"{turn_name} has a tool call whose arguments, {short(arguments)}, are not a JSON object")
    return call | {"function": _renamed(function, key, "arguments") | {"arguments": arguments}}


def served_tool(given: Any) -> dict[str, Any]:
    """A tool with its schema as an object, under `parameters`."""
    tool = _wrapped(given, "a tool")
    function = _renamed(tool["function"], "input_schema", "parameters")
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"])
    return tool | {"function": function}


def _renamed(fields: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Keeps the order of the keys, in which a template may write them."""
    return {new if key == old else key: value for key, value in fields.items()}


def _wrapped(given: Any, what: str, beside: Collection[str] = ()) -> dict[str, Any]:
    """A tool or a call as {"type": "function", "function": ...}. The keys in `beside` stay outside the function."""
    value = parsed(given)
    if isinstance(value, dict) and "function" not in value:
        outer = {key: item for key, item in value.items() if key in beside}
        inner = {key: item for key, item in value.items() if key not in (*beside, "type")}
        value = outer | {"function": inner}
    function = value.get("function") if isinstance(value, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not name:
        raise Refused(f"{what} is {short(given)}, not a function with a name")
    return dict(value) if "type" in value else {"type": "function", **value}
