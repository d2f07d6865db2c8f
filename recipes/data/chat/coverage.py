"""The proof that nothing in a row vanishes: each of its texts is in a trained reply, or in the prompt of one.

There are two checks. The texts themselves are looked for where they belong, which shows a template that cuts them. A
short text might be found by chance, so the conversation is also rendered with a mark of its own in place of each.
The reasoning of a turn that is not trained is exempt: most templates leave it out of a prompt on purpose.
"""

import bisect
import re
from collections.abc import Sequence
from typing import Any

from gacc.recipes.data.chat import reasoning, texts
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.messages import said
from gacc.recipes.data.chat.refusal import OTHER_TEMPLATE, Refused, ignoring
from gacc.recipes.data.chat.template import MARK
from gacc.recipes.data.chat.texts import CALLS, CONTENT, THOUGHT, Text
from gacc.recipes.data.chat.values import is_setting, strings

_MARKS = re.compile(rf"{MARK}\d{{8}}")


def require_reply(dialogue: Dialogue, turn: int, reply: str) -> None:
    if lost := texts.missing(texts.texts_of(dialogue.turns[turn]), reply, dialogue.template.source):
        raise _lost(dialogue, turn, lost[0].kind)


def require_context(dialogue: Dialogue, turns: range, rendering: str) -> None:
    for turn in turns:
        message = dialogue.turns[turn]
        if message["role"] == "assistant" and (block := reasoning.inline(message)):
            message = message | {"content": "\n".join(said(message)).removeprefix(block)}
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
    listing = prompt if "tools" in template.variables else "".join(said(first) if first["role"] == "system" else ())
    if not all(_has(dialogue, listing, function["name"]) for function in functions):
        raise Refused(f"{template.name} does not write its `tools`", f"{OTHER_TEMPLATE}. {ignoring('tools')}")
    for function in functions if dialogue.format.dialect.writes_parameters else ():
        if lost := [name for name in _parameter_names(function) if not _has(dialogue, prompt, name)]:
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
    named = schema.get("properties", {} if schema.get("type") == "object" else schema)
    return [str(name) for name, each in named.items() if isinstance(each, dict)] if isinstance(named, dict) else []


def require_marks(dialogue: Dialogue, replies: Sequence[int], count: int) -> None:
    """Requires that the template has a place for each text of the first `count` turns."""
    owners: dict[str, tuple[int, str]] = {}
    messages = []
    for turn, message in enumerate(dialogue.turns[:count]):

        def mark(text: Text, turn: int = turn) -> str:
            if text.kind == THOUGHT:
                return text.value
            owners[found := f"{MARK}{len(owners):08}"] = turn, text.kind
            return found

        messages.append(dialogue.format.dialect.adapted(texts.mapped(message, mark)))
    whole = dialogue.attempt(messages)
    if not whole:  # It fails on marks, as a template does that looks a call up among the tools.
        return
    written = set(_MARKS.findall(whole))
    for found, (turn, kind) in reversed(owners.items()):
        place = bisect.bisect_left(replies, turn)
        if found not in written and place < len(replies):  # The turn may be written only while it is recent.
            reply = replies[place]
            rendering = dialogue.attempt(messages[: turn + 1] if turn == reply else messages[:reply], turn != reply)
            written.update(_MARKS.findall(rendering))
        if found not in written:
            raise _lost(dialogue, turn, kind)


def _has(dialogue: Dialogue, rendering: str, text: str) -> bool:
    return text in rendering or texts.has_words(rendering, text, dialogue.template.source)


def _lost(dialogue: Dialogue, turn: int, kind: str) -> Refused:
    template = dialogue.template
    place = f"turn {turn + 1} ({dialogue.turns[turn]['role']})"
    if kind not in (CONTENT, CALLS, THOUGHT):
        way_out = f"Move the text into the turn's content, or name a template in data.chat_template. {ignoring(kind)}"
        return Refused(f"{template.name} does not write the field `{kind}` of {place}", way_out)
    return Refused(f"{template.name} does not write all {kind} of {place}", OTHER_TEMPLATE)
