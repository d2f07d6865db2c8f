"""A row in the form that a server gives to a chat template.

It follows vLLM and `transformers serve`: tools and calls are wrapped as OpenAI's API has them, a call's arguments are
an object, null content is empty, and reasoning stands under each of its usual names.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from gacc.recipes.data.chat import exclusions, extras
from gacc.recipes.data.chat.forms import Conversation, with_system
from gacc.recipes.data.chat.messages import RESULT_ROLES, Message, is_parts, said
from gacc.recipes.data.chat.refusal import Refused, ignoring
from gacc.recipes.data.chat.template import Variables
from gacc.recipes.data.chat.values import as_list, is_bookkeeping, parsed, strings
from gacc.recipes.data.formats.rows import folded, short

REASONING = ("reasoning_content", "reasoning", "thinking")
RESERVED = ("messages", "tools", "add_generation_prompt")
"""The variables of a template that come from the row itself."""
_REASONING_BLOCKS = ("reasoning_details", "thinking_blocks")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ARGUMENTS = ("arguments", "parameters", "args", "input")


class Request(NamedTuple):
    messages: list[Message]
    """Each one's content is a text or a list of text parts."""
    variables: Variables
    """The row's own: its tools, its documents and its `chat_template_kwargs`."""
    unlearnt: frozenset[int] = frozenset()
    """The turns that are marked as not to be learnt."""
    prompt_turns: int = 0


def request_of(row: Conversation) -> Request | None:
    """None for a row that is marked as not to be learnt."""
    if row.extras:
        if not exclusions.is_learnt(row.extras, "it"):
            return None
        extras.refuse_media(row.extras, "it")
        row = _with_reasoning(with_system(row, "system_prompt"))
    messages = []
    unlearnt = set()
    for index, turn in enumerate(row.messages):
        if len(turn) == 2 and type(turn["content"]) is str and turn["role"] != "function":
            messages.append(turn)
            continue
        if not exclusions.is_learnt(turn, f"turn {index + 1}"):
            unlearnt.add(index)
        messages.append(_message(turn, f"turn {index + 1}"))
    extras.require_in_turns(row.extras, messages)
    return Request(messages, _variables(row), frozenset(unlearnt), row.prompt_turns)


def _with_reasoning(row: Conversation) -> Conversation:
    """A row's own `reasoning_content` is that of its last reply."""
    last = row.messages[-1]
    if "reasoning_content" not in row.extras or last["role"] != "assistant":
        return row
    return row._replace(messages=[*row.messages[:-1], {"reasoning_content": row.extras["reasoning_content"]} | last])


def _message(turn: Message, name: str) -> Message:
    message = {key: value for key, value in turn.items() if folded(key) not in exclusions.FIELDS}
    extras.refuse_media(message, name)
    if message["role"] == "function":
        message["role"] = "tool"
    content = message["content"]
    if content is None:
        content = message.pop("refusal", "")
    message["content"], thoughts = _content(content, message["role"], name)
    for key in REASONING:
        if not isinstance(thought := message.pop(key, ""), str):
            raise Refused(f"the {key} of {name} is not text", f"Mend the row. {ignoring(key)}")
        thoughts.append(thought)
    for key in _REASONING_BLOCKS:
        thoughts += strings(message.pop(key, None))
    if reasoning := _joined(thoughts, "\n".join(said(message))):
        message |= dict.fromkeys(REASONING, reasoning)
    calls = message.pop("tool_calls", [])
    if older := message.pop("function_call", None):
        calls = [*calls, older]
    if calls:
        message["tool_calls"] = [_call(call, name) for call in calls]
    return message


def _joined(thoughts: list[str], content: str) -> str:
    """A turn's reasoning, which may have been saved more than once, and also between tags in the content."""
    kept: list[str] = []
    inline = content.rpartition("</think>")[0]
    for thought in thoughts:
        if not any(thought.strip() in other for other in (inline, *kept)):
            kept.append(thought)
    return "\n".join(kept)


def _content(content: Any, role: str, name: str) -> tuple[str | list[dict[str, str]], list[str]]:
    """A turn's content, and the reasoning among its parts."""
    if isinstance(content, str):
        return content, []
    is_result = role in RESULT_ROLES
    if not is_parts(content) or (is_result and not any(part["type"] in _TEXT_PARTS for part in content)):
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True), []  # As a client sends a result.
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
    function = call["function"]
    key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
    arguments = function.get(key)
    if isinstance(arguments, str):
        arguments = parsed(arguments.strip())
    if arguments and not isinstance(arguments, dict):
        raise Refused(f"{name} has a tool call whose arguments, {short(arguments)}, are not a JSON object")
    if not arguments and (others := [x for x in function if x != key and function[x] and not is_bookkeeping(x)]):
        raise Refused(f"{name} has a tool call with `{others[0]}` and no `arguments`")
    renamed = {"arguments" if each == key else each: value for each, value in function.items()}
    return call | {"function": renamed | {"arguments": arguments or {}}}


def _tool(given: Any) -> dict[str, Any]:
    tool = _wrapped(given, "a tool")
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool["function"].items()}
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"])
    return tool | {"function": function}


def _wrapped(given: Any, what: str, beside: Collection[str] = ()) -> dict[str, Any]:
    """A tool or a call as {"type": "function", "function": ...}. The keys in `beside` stay outside the function."""
    value = parsed(given)
    if isinstance(value, dict) and "function" not in value:
        outer = {key: item for key, item in value.items() if key in beside}
        value = outer | {"function": {key: item for key, item in value.items() if key not in (*beside, "type")}}
    function = value.get("function") if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise Refused(f"{what} is {short(given)}, not a function with a name")
    return dict(value) if "type" in value else {"type": "function", **value}


def _variables(row: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if given := parsed(row.extras.get("chat_template_kwargs")):
        if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
            raise Refused(f"its chat_template_kwargs is {short(given)}, not an object")
        variables = {name: x for name, x in given.items() if x is not None and folded(name) not in row.ignored}
        if reserved := [name for name in RESERVED if name in variables]:
            raise Refused(f"its chat_template_kwargs sets `{reserved[0]}`, which comes from the row itself")
    if tools := row.tools or as_list(row.extras.get("functions"), "functions"):
        variables["tools"] = [_tool(tool) for tool in tools]
    if documents := parsed(row.extras.get("documents")):
        variables["documents"] = documents
    return variables
