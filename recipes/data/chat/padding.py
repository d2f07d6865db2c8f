"""The nulls with which a table pads tool calls and tools, and which stay in its export to JSON Lines or CSV.

A column of structs gives every call the arguments of all the table's calls, as null. Parquet's types show that, but
text does not, so a null is dropped only where the row itself shows that it was never written.
"""

from typing import Any

from gacc.recipes.data.chat.tool_schema import JsonObject, ValueSchema, as_object, properties_of
from gacc.recipes.data.chat.values import as_list, parsed

_CALL_FIELDS = ("tool_calls", "function_call")
_MAY_BE_NULL = ("default", "const")
"""The keys of a JSON Schema in which null is a value."""


def without_padding(turns: list[Any], tools: Any, field: str) -> tuple[list[Any], Any]:
    """A row's turns, and the tools in its `field`, without the nulls of padding. Arguments in JSON text have none."""
    listed = as_list(tools, field)
    schemas = dict(map(_name_and_schema, listed))
    has_padded_tools = any(None in properties_of(schema).values() for schema in schemas.values())
    is_padded = has_padded_tools or any(map(_is_padded_turn, turns))
    if has_padded_tools or (is_padded and not isinstance(tools, str)):
        tools = _without_nulls(listed)
    return [_turn(turn, schemas, is_padded) for turn in turns], tools


def _is_padded_turn(turn: dict[str, Any]) -> bool:
    """Whether a turn that cannot call a tool has `tool_calls: null`, which only padding would give it."""
    has_null = any(field in turn and turn[field] is None for field in _CALL_FIELDS)
    return has_null and turn.get("role") in ("system", "user", "tool")


def _turn(turn: dict[str, Any], schemas: dict[str, JsonObject], is_padded: bool) -> dict[str, Any]:
    turn = dict(turn)
    if isinstance(turn.get("tool_calls"), list):
        turn["tool_calls"] = [_call(call, schemas, is_padded) for call in turn["tool_calls"]]
    if isinstance(turn.get("function_call"), dict):
        turn["function_call"] = _call(turn["function_call"], schemas, is_padded)
    return turn


def _call(call: Any, schemas: dict[str, JsonObject], is_padded: bool) -> Any:
    """A call, which may or may not nest its name and arguments under `function`."""
    if not isinstance(call, dict):
        return call
    if is_padded:
        call = {key: value for key, value in call.items() if value is not None}
    if isinstance(call.get("function"), dict):
        return call | {"function": _call(call["function"], schemas, is_padded)}
    schema = ValueSchema.of_arguments(schemas.get(str(call.get("name")), {}))
    return {key: _arguments(value, schema, is_padded) for key, value in call.items()}


def _arguments(value: Any, schema: ValueSchema, is_padded: bool) -> Any:
    if isinstance(value, list):
        item_schema = schema.of_items()
        return [_arguments(item, item_schema, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, item in value.items():
        if item is not None:
            kept[name] = _arguments(item, schema.of_field(name), is_padded)
        elif _is_real_null(name, schema, is_padded):
            kept[name] = None
    return kept


def _is_real_null(name: str, schema: ValueSchema, is_padded: bool) -> bool:
    """A padded row keeps only the nulls that the tool allows. Any other row keeps those of the tool's parameters."""
    if is_padded:
        return schema.of_field(name).allows_null()
    return not schema.lacks_field(name)


def _name_and_schema(tool: Any) -> tuple[str, JsonObject]:
    tool = as_object(parsed(tool))
    function = as_object(tool.get("function") or tool)
    parameters = function.get("parameters") or function.get("input_schema")
    return str(function.get("name")), as_object(parsed(parameters))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in _MAY_BE_NULL}
    return value
