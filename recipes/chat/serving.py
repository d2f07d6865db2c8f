"""A row in the form that a server gives to a chat template.

It follows vLLM and `transformers serve`: tools and calls are wrapped as OpenAI's API has them, a call's arguments are
an object, null content is empty, and reasoning stands under each of its usual names.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gacc.recipes.chat import exclusions, forms
from gacc.recipes.chat.forms import Conversation, Message
from gacc.recipes.chat.refusal import Refused, ignoring
from gacc.recipes.chat.template import Variables
from gacc.recipes.text.formats.rows import folded, short

REASONING = ("reasoning_content", "reasoning", "thinking")
RESERVED = ("messages", "tools", "add_generation_prompt")
"""The variables of a template that come from the row itself."""
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class Request(NamedTuple):
    messages: list[Message]
    """Each one's content is a text or a list of text parts."""
    variables: Variables
    """The row's own: its tools, its documents and its `chat_template_kwargs`."""
    unlearnt: frozenset[int] = frozenset()
    prompt_turns: int = 0


def request_of(row: Conversation, ignored: Collection[str] = ()) -> Request | None:
    """None for a row that is marked as not to be learnt. `ignored` are the fields to leave out of its turns."""
    if row.extras and not exclusions.is_learnt(row.extras, "it"):
        return None
    messages = []
    unlearnt = set(row.unlearnt)
    for index, turn in enumerate(row.messages):
        if len(turn) == 2 and type(turn["content"]) is str and turn["role"] != "function":
            messages.append(turn)
            continue
        fields = {key: value for key, value in turn.items() if folded(key) not in ignored}
        if not exclusions.is_learnt(fields, f"turn {index + 1}"):
            unlearnt.add(index)
        messages.append(_message(fields, f"turn {index + 1}"))
    if row.extras:
        _take_in(row.extras, messages)
    return Request(messages, _variables(row), frozenset(unlearnt), row.prompt_turns)


def _message(turn: Message, name: str) -> Message:
    message = {key: value for key, value in turn.items() if key not in (*exclusions.FIELDS, *exclusions.NOT_OBEYED)}
    _refuse_media(message, name)
    if message["role"] == "function":
        message["role"] = "tool"
    message["content"], thoughts = _content(message["content"], name)
    thoughts += [message.pop(key) for key in REASONING if key in message]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise Refused(f"the reasoning of {name} is not text")
    if reasoning := "\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message |= dict.fromkeys(REASONING, reasoning)
    calls = message.pop("tool_calls", [])
    if older := message.pop("function_call", None):
        calls = [*calls, older]
    if calls:
        message["tool_calls"] = [_call(call, name) for call in calls]
    return message


def _content(content: Any, name: str) -> tuple[str | list[dict[str, str]], list[Any]]:
    """A turn's content, and the reasoning among its parts."""
    if content is None or isinstance(content, str):
        return content or "", []
    if not forms.is_parts(content):  # A tool's result, which a client sends as JSON text.
        return json.dumps(content, ensure_ascii=False, default=str), []
    parts = []
    thoughts = []
    for part in content:
        if not exclusions.is_learnt(part, name):
            raise Refused(
                f"a part of {name} is marked as not to be learnt, and gacc learns a turn whole or not at all",
                "Make the part a turn of its own, or give the turn `weight: 0`",
            )
        if part["type"] in REASONING:
            thoughts.append(part["text"])
        elif part["type"] in _TEXT_PARTS:
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise Refused(f"{name} has a part of type {short(part['type'])}, and only text is read")
    if thoughts and len(parts) == 1:
        return parts[0]["text"], thoughts
    return parts or "", thoughts


def _call(given: Any, name: str) -> dict[str, Any]:
    call = _wrapped(given, f"a tool call of {name}", beside=("id", "index"))
    function = dict(call["function"])
    arguments = function.get("arguments")
    if arguments is None:
        arguments = function.pop("parameters", None) or function.pop("args", None)
    if isinstance(arguments, str) and arguments.strip():
        arguments = forms.parsed(arguments)
    if arguments and not isinstance(arguments, dict):
        raise Refused(f"{name} has a tool call whose arguments, {short(arguments)}, are not a JSON object")
    return call | {"function": function | {"arguments": arguments or {}}}


def _tool(given: Any) -> dict[str, Any]:
    tool = _wrapped(given, "a tool")
    parameters = tool["function"].get("parameters")
    if isinstance(parameters, str):
        return tool | {"function": tool["function"] | {"parameters": forms.parsed(parameters)}}
    return tool


def _wrapped(given: Any, what: str, beside: Collection[str] = ()) -> dict[str, Any]:
    """A tool or a call as {"type": "function", "function": ...}. The keys in `beside` stay outside the function."""
    value = forms.parsed(given)
    if isinstance(value, dict) and "function" not in value:
        outer = {key: item for key, item in value.items() if key in beside}
        value = outer | {"function": {key: item for key, item in value.items() if key not in (*beside, "type")}}
    function = value.get("function") if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refused(f"{what} is {short(given)}, not a function with a name")
    return dict(value) if "type" in value else {"type": "function", **value}


def _variables(row: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if arguments := row.extras.get("chat_template_kwargs"):
        arguments = forms.parsed(arguments)
        if not isinstance(arguments, dict):
            raise Refused(f"its chat_template_kwargs is {short(arguments)}, not an object")
        if reserved := [name for name in RESERVED if name in arguments]:
            raise Refused(f"its chat_template_kwargs sets `{reserved[0]}`, which comes from the row itself")
        variables |= {name: value for name, value in arguments.items() if value is not None}
    if tools := row.tools or forms.as_list(row.extras.get("functions", []), "functions"):
        variables["tools"] = [_tool(tool) for tool in tools]
    if documents := forms.parsed(row.extras.get("documents")):
        variables["documents"] = documents
    return variables


def _take_in(extras: Mapping[str, Any], messages: list[Message]) -> None:
    """Puts the row's other texts in its turns, and refuses those that have no place."""
    _refuse_media(extras, "it")
    ends_in_reply = messages[-1]["role"] == "assistant"
    for name, value in extras.items():
        if name in forms.ANSWERS and value and not ends_in_reply:
            raise Refused(f"its `{name}` is not among its turns", f"Make it the last turn. {ignoring(name)}")
        if name not in forms.OTHER_TEXTS or not isinstance(value, str) or _is_said(value.strip(), messages):
            continue
        if name == "reasoning_content" and ends_in_reply and name not in messages[-1]:
            messages[-1] = messages[-1] | dict.fromkeys(REASONING, value)
        else:
            raise Refused(f"its `{name}` is in none of its turns", f"Move the text into a turn. {ignoring(name)}")


def _is_said(text: str, messages: list[Message]) -> bool:
    return any(text in each for message in messages for each in (*said(message), message.get("reasoning", "")))


def _refuse_media(fields: Mapping[str, Any], owner: str) -> None:
    for name in forms.MEDIA:
        if forms.parsed(fields.get(name)) not in (None, "", []):
            raise Refused(f"{owner} has `{name}`, and gacc trains on text only", f"Remove the row. {ignoring(name)}")


def said(message: Message) -> list[str]:
    """The texts of a message's content."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]
