"""The ways in which a turn is saved, each read as a message with a role and content."""

from collections.abc import Collection
from typing import Any

from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.values import as_list, as_text, parsed
from gacc.recipes.data.formats.rows import folded, short

Message = dict[str, Any]

THINK_OPENING = "<think>"
THINK_CLOSING = "</think>"

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "environment"), "tool")
_PLAIN_ROLES = ("system", "user", "assistant")
RESULT_ROLES = ("tool", "function", "ipython")
_PART_TEXTS = ("text", "value", "content", "thinking", "refusal")
"""The keys under which a part of a turn's content may have its text."""
_IN_PLACE_OF_CONTENT = {"tool_calls", "function_call", "refusal"}


def read(turn: Any, number: int, ignored: Collection[str]) -> Message:
    """A turn without its null fields, and without those whose folded names are `ignored`."""
    if not isinstance(turn, dict):
        raise Refused(f"turn {number} is {short(turn)}, not an object with a role and content")
    is_plain = len(turn) == 2 and type(turn.get("content")) is str and turn.get("role") in _PLAIN_ROLES
    if is_plain:
        return {"role": turn["role"], "content": turn["content"]}
    fields = {str(key): value for key, value in turn.items() if value is not None and folded(str(key)) not in ignored}
    named = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    role = _ROLES.get(str(named).strip().lower())
    if role is None:
        problem = "no role" if named is None else f"the unknown role {short(named)}"
        raise Refused(f"turn {number} has {problem}. Valid: {', '.join(_ROLES)}")
    if named == "function_call":  # ShareGPT keeps the calls as JSON in the turn's text.
        calls = parsed(content)
        if not isinstance(calls, list):
            calls = [calls]
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = ""
    calls = as_list(fields.pop("tool_calls", []), f"tool_calls in turn {number}")
    if calls:
        if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
            raise Refused(f"turn {number} has a tool call that is not an object")
        fields["tool_calls"] = calls
    if content is None and _IN_PLACE_OF_CONTENT.isdisjoint(fields):
        raise Refused(f"turn {number} has no content")
    return {"role": role, "content": _content(content, role, number), **fields}


def _content(content: Any, role: str, number: int) -> Any:
    is_result = role in RESULT_ROLES
    if _is_typed_list(content):
        has_text_part = any("text" in part["type"] for part in content)
        if has_text_part or not is_result:  # A tool's result may be any list of objects.
            return [_part(part, number) for part in content]
    if content is None or (is_result and isinstance(content, dict | list | bool)):
        return content
    return as_text(content, f"content in turn {number}")


def _is_typed_list(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and isinstance(part.get("type"), str) for part in content)


def _part(part: dict[str, Any], number: int) -> dict[str, Any]:
    """A part of a turn's content, with its text under `text`."""
    for key in _PART_TEXTS:
        if isinstance(part.get(key), str):
            return part | {"text": part[key]}
    raise Refused(f"turn {number} has a part of type {short(part['type'])} with no text, and only text is read")


def is_parts(content: Any) -> bool:
    """Whether a message's content is a list of parts that each have a text."""
    return _is_typed_list(content) and all(isinstance(part.get("text"), str) for part in content)


def content_texts(message: Message) -> list[str]:
    """The texts of content that is a text or a list of parts."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def content_text(message: Message) -> str:
    """The content as one text. Parts are joined by line breaks, as in vLLM."""
    return "\n".join(content_texts(message))


def inline_reasoning(message: Message) -> str:
    """The reasoning that opens a message's content, with its tags and the space after them. Empty if it has none."""
    content = content_text(message)
    _, closing, answer = content.rpartition(THINK_CLOSING)
    if not closing:
        return ""
    return content[: len(content) - len(answer.lstrip())]
