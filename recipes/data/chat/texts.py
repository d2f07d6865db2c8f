"""The texts that a turn carries: listing them, replacing them, and finding them in a rendering."""

import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gacc.recipes.data.chat.messages import Message, content_texts
from gacc.recipes.data.chat.serving import REASONING
from gacc.recipes.data.chat.values import is_bookkeeping

CONTENT = "the content"
CALLS = "the tool calls"
THOUGHT = "the reasoning"

_WORD = re.compile(r"\w+")
_SWITCH = re.compile(r"</?[\w|]+>|/\w+")


class Text(NamedTuple):
    kind: str
    """`CONTENT`, `CALLS`, `THOUGHT` or the name of another field."""
    value: str


def texts_of(message: Message) -> list[Text]:
    found = []

    def note(text: Text) -> str:
        found.append(Text(text.kind, text.value.strip()))
        return text.value

    mapped(message, note)
    return found


def mapped(message: Message, change: Callable[[Text], str]) -> Message:
    """A message in a server's form, with each text that is not blank changed."""
    changed = dict(message)
    if REASONING[0] in message:
        changed |= dict.fromkeys(REASONING, _mapped(THOUGHT, message[REASONING[0]], change))
    for key, value in message.items():
        if key == "content" and isinstance(value, list):
            changed[key] = [part | {"text": _mapped(CONTENT, part["text"], change)} for part in value]
        elif key == "content":
            changed[key] = _mapped(CONTENT, value, change)
        elif key == "tool_calls":
            changed[key] = [_mapped_call(call, change) for call in value]
        elif key not in REASONING and not is_bookkeeping(key) and not _repeats_content(value, message):
            changed[key] = _mapped(key, value, change)
    return changed


def _mapped(kind: str, value: Any, change: Callable[[Text], str]) -> Any:
    """A call's arguments have no bookkeeping, and their whole numbers count as texts."""
    if isinstance(value, dict):
        changed = dict(value)
        for key, item in value.items():
            if kind == CALLS or not is_bookkeeping(key):
                changed[key] = _mapped(kind, item, change)
        return changed
    if isinstance(value, list):
        return [_mapped(kind, item, change) for item in value]
    if isinstance(value, str) and value.strip():
        return change(Text(kind, value))
    if kind == CALLS and type(value) is int:
        return change(Text(kind, str(value)))
    return value


def _mapped_call(call: dict[str, Any], change: Callable[[Text], str]) -> dict[str, Any]:
    function = call["function"]
    changed = {key: _mapped(CALLS, function[key], change) for key in ("name", "arguments")}
    return call | {"function": function | changed}


def _repeats_content(value: Any, message: Message) -> bool:
    return isinstance(value, str) and any(value.strip() in text for text in content_texts(message))


def missing(texts: Iterable[Text], rendering: str, template_source: str) -> list[Text]:
    """The texts that a rendering lacks. Each needs a place of its own, so one copy does not stand for two calls."""
    lost = []
    thoughts = []
    for text in sorted(texts, key=lambda text: (-len(text.value), text.kind == THOUGHT)):
        if text.value in rendering:
            rendering = rendering.replace(text.value, "\0", 1)
        elif text.kind == THOUGHT:  # Its words are looked for once the answer, which may repeat them, is taken out.
            thoughts.append(text)
        elif not has_words(rendering, text.value, template_source):
            lost.append(text)
    return lost + [text for text in thoughts if not has_words(rendering, text.value, template_source)]


def shared_length(one: str, other: str) -> int:
    """The length of the start that two texts share."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (These are no paths.)


def has_words(rendering: str, text: str, template_source: str) -> bool:
    """Whether a rendering has all the words of a text, which a template may have escaped or laid out anew.

    Switches that the template knows, such as `/no_think`, need not be there.
    """
    text = _SWITCH.sub(lambda switch: " " if switch[0] in template_source else switch[0], text)
    rendering = rendering.casefold()
    others = set(_WORD.findall(text.casefold())) - set(_WORD.findall(rendering))
    return all(word in rendering or json.dumps(word)[1:-1] in rendering for word in others)
