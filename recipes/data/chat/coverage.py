"""Checks that a template drops nothing of a row: each of its texts is in a trained reply, or in the prompt of one.

There are two checks. The texts themselves are looked for where they belong, which shows a template that cuts them. A
short text might be found by chance, so the conversation is also rendered with a distinct placeholder for each.
The reasoning of a turn that is not trained is exempt: most templates leave it out of a prompt on purpose.
"""

import bisect
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from gacc.recipes.data.chat import texts
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.messages import Message, content_text, content_texts, inline_reasoning
from gacc.recipes.data.chat.refusal import OTHER_TEMPLATE, Refused, ignoring
from gacc.recipes.data.chat.template import PLACEHOLDER
from gacc.recipes.data.chat.texts import CALLS, CONTENT, THOUGHT, Text
from gacc.recipes.data.chat.values import is_setting, strings

_PLACEHOLDERS = re.compile(rf"{PLACEHOLDER}\d{{8}}")


def require_reply(dialogue: Dialogue, turn: int, reply: str) -> None:
    lost = texts.missing(texts.texts_of(dialogue.turns[turn]), reply, dialogue.template.source)
    if lost:
        raise _lost(dialogue, turn, lost[0].kind)


def require_context(dialogue: Dialogue, turns: range, rendering: str) -> None:
    for turn in turns:
        message = dialogue.turns[turn]
        block = inline_reasoning(message) if message["role"] == "assistant" else ""
        if block:
            message = message | {"content": content_text(message).removeprefix(block)}
        for text in texts.texts_of(message):
            if text.kind != THOUGHT and not _has(dialogue, rendering, text.value):
                raise _lost(dialogue, turn, text.kind)


def require_variables(dialogue: Dialogue, prompt: str) -> None:
    """Requires the row's tools, its documents and the texts of its `chat_template_kwargs` in a prompt."""
    template = dialogue.template
    for name, value in dialogue.request.variables.items():
        if name == "tools":
            _require_tools(dialogue, value, prompt)
            continue
        wanted = [text for text in strings(value) if name == "documents" or not is_setting(text)]
        if not all(name in template.variables and _has(dialogue, prompt, text) for text in wanted):
            raise Refused(f"{template.name} does not write its `{name}`", f"{OTHER_TEMPLATE}. {ignoring(name)}")


def _require_tools(dialogue: Dialogue, tools: list[Any], prompt: str) -> None:
    """A template chooses how much of a schema to show. The row's own system prompt may also list the tools."""
    template = dialogue.template
    functions = [tool["function"] for tool in tools]
    first = dialogue.turns[0]
    if "tools" in template.variables:
        listing = prompt
    elif first["role"] == "system":
        listing = "".join(content_texts(first))
    else:
        listing = ""
    if not all(_has(dialogue, listing, function["name"]) for function in functions):
        raise Refused(f"{template.name} does not write its `tools`", f"{OTHER_TEMPLATE}. {ignoring('tools')}")
    if not dialogue.format.dialect.writes_parameters:
        return
    for function in functions:
        lost = [name for name in _parameter_names(function) if not _has(dialogue, prompt, name)]
        if lost:
            raise Refused(
                f"{template.name} does not write the parameter `{lost[0]}` of the tool {function['name']}",
                'Give its `parameters` as a JSON Schema, {"type": "object", "properties": ...}, or set '
                "data.chat_template=chatml",
            )


def _parameter_names(function: dict[str, Any]) -> list[str]:
    """Some data sets give the parameters by their names, with no JSON Schema around them."""
    schema = function.get("parameters")
    if not isinstance(schema, dict):
        return []
    is_json_schema = "properties" in schema or schema.get("type") == "object"
    parameters = schema.get("properties") if is_json_schema else schema
    if not isinstance(parameters, dict):
        return []
    return [str(name) for name, parameter in parameters.items() if isinstance(parameter, dict)]


def require_placeholders(dialogue: Dialogue, replies: Sequence[int], count: int) -> None:
    """Requires that the template has a place for each text of the first `count` turns."""
    messages, owners = _with_placeholders(dialogue, count)
    whole = dialogue.attempt(messages)
    if not whole:  # It fails on placeholders, as a template does that looks a call up among the tools.
        return
    written = set(_PLACEHOLDERS.findall(whole))
    for placeholder, (turn, kind) in reversed(owners.items()):
        if placeholder in written:
            continue
        # The turn may be written only while it is recent, so look in the first reply that needs it.
        place = bisect.bisect_left(replies, turn)
        if place < len(replies):
            if replies[place] == turn:
                rendering = dialogue.attempt(messages[: turn + 1])
            else:
                rendering = dialogue.attempt(messages[: replies[place]], as_prompt=True)
            written.update(_PLACEHOLDERS.findall(rendering))
        if placeholder not in written:
            raise _lost(dialogue, turn, kind)


def _with_placeholders(dialogue: Dialogue, count: int) -> tuple[list[Message], dict[str, tuple[int, str]]]:
    """The first `count` messages with placeholders for their texts, and the turn and kind of each placeholder."""
    owners: dict[str, tuple[int, str]] = {}

    def replace(turn: int, text: Text) -> str:
        if text.kind == THOUGHT:
            return text.value
        placeholder = f"{PLACEHOLDER}{len(owners):08}"
        owners[placeholder] = turn, text.kind
        return placeholder

    messages = []
    for turn, message in enumerate(dialogue.turns[:count]):
        messages.append(dialogue.format.dialect.adapted(texts.mapped(message, partial(replace, turn))))
    return messages, owners


def _has(dialogue: Dialogue, rendering: str, text: str) -> bool:
    return text in rendering or texts.has_words(rendering, text, dialogue.template.source)


def _lost(dialogue: Dialogue, turn: int, kind: str) -> Refused:
    template = dialogue.template
    place = f"turn {turn + 1} ({dialogue.turns[turn]['role']})"
    if kind not in (CONTENT, CALLS, THOUGHT):
        way_out = f"Move the text into the turn's content, or name a template in data.chat_template. {ignoring(kind)}"
        return Refused(f"{template.name} does not write the field `{kind}` of {place}", way_out)
    return Refused(f"{template.name} does not write all {kind} of {place}", OTHER_TEMPLATE)
