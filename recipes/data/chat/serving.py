"""A row in the form that a server gives to a chat template.

It follows vLLM and `transformers serve`: tools and calls are wrapped as OpenAI's API has them, a call's arguments are
an object, null content is empty, and reasoning stands under each of its usual names.
"""

import json
from typing import Any, NamedTuple

from gacc.recipes.data.chat import exclusions, extras
from gacc.recipes.data.chat.calls import served_call, served_tool
from gacc.recipes.data.chat.forms import Conversation, with_system
from gacc.recipes.data.chat.messages import RESULT_ROLES, Message, inline_reasoning, is_parts
from gacc.recipes.data.chat.refusal import Refused, ignoring
from gacc.recipes.data.chat.template import Variables
from gacc.recipes.data.chat.values import as_list, parsed, strings
from gacc.recipes.data.formats.rows import folded, short

REASONING = ("reasoning_content", "reasoning", "thinking")
RESERVED = ("messages", "tools", "add_generation_prompt")
"""The variables of a template that come from the row itself."""
_REASONING_BLOCKS = ("reasoning_details", "thinking_blocks")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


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
    last = {"reasoning_content": row.extras["reasoning_content"]} | last
    return row._replace(messages=[*row.messages[:-1], last])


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
        thought = message.pop(key, "")
        if not isinstance(thought, str):
            raise Refused(f"the {key} of {name} is not text", f"Mend the row. {ignoring(key)}")
        thoughts.append(thought)
    for key in _REASONING_BLOCKS:
        thoughts += strings(message.pop(key, None))
    reasoning = _joined(thoughts, inline_reasoning(message))
    if reasoning:
        message |= dict.fromkeys(REASONING, reasoning)
    calls = message.pop("tool_calls", [])
    function_call = message.pop("function_call", None)
    if function_call:
        calls = [*calls, function_call]
    if calls:
        message["tool_calls"] = [served_call(call, name) for call in calls]
    return message


def _joined(thoughts: list[str], inline: str) -> str:
    """A turn's reasoning, which may have been saved more than once, and also `inline` in the content."""
    kept: list[str] = []
    for thought in thoughts:
        if not any(thought.strip() in other for other in (inline, *kept)):
            kept.append(thought)
    return "\n".join(kept)


def _content(content: Any, role: str, name: str) -> tuple[str | list[dict[str, str]], list[str]]:
    """A turn's content, and the reasoning among its parts."""
    if isinstance(content, str):
        return content, []
    if _is_data(content, role):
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
    if not parts:
        return "", thoughts
    return parts, thoughts


def _is_data(content: Any, role: str) -> bool:
    """Whether content is a tool's result as a JSON value, and not a list of parts."""
    if not is_parts(content):
        return True
    return role in RESULT_ROLES and not any(part["type"] in _TEXT_PARTS for part in content)


def _variables(row: Conversation) -> dict[str, Any]:
    variables = _template_kwargs(row)
    tools = row.tools or as_list(row.extras.get("functions"), "functions")
    if tools:
        variables["tools"] = [served_tool(tool) for tool in tools]
    documents = parsed(row.extras.get("documents"))
    if documents:
        variables["documents"] = documents
    return variables


def _template_kwargs(row: Conversation) -> dict[str, Any]:
    given = parsed(row.extras.get("chat_template_kwargs"))
    if not given:
        return {}
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise Refused(f"its chat_template_kwargs is {short(given)}, not an object")
    variables = {name: value for name, value in given.items() if value is not None and folded(name) not in row.ignored}
    for name in RESERVED:
        if name in variables:
            raise Refused(f"its chat_template_kwargs sets `{name}`, which comes from the row itself")
    return variables
