"""The fields beside a row's conversation that bear on it. Any others, such as an id or a source, are not read."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from gacc.recipes.data.chat import exclusions
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused, ignoring
from gacc.recipes.data.chat.values import is_setting, parsed, strings

_MEDIA_SUFFIXES = ("", "s", "_path", "_paths", "_url", "_urls")
_MEDIA = [kind + suffix for kind, suffix in product(("image", "video", "audio"), _MEDIA_SUFFIXES)]
_TEXTS = {"system", "system_prompt", "instruction", "input", "context", "history", "reasoning_content"}
_TEXTS |= {"reasoning", "thinking", "chosen", "completion", "output", "response"}
"""Fields whose text the conversation is expected to hold."""
NAMES = {"chat_template_kwargs", "documents", "functions", *_MEDIA, *_TEXTS, *exclusions.FIELDS}


def refuse_media(fields: Mapping[str, Any], owner: str) -> None:
    for name in _MEDIA:
        if name in fields and parsed(fields[name]) not in (None, "", []):
            raise Refused(f"{owner} has `{name}`, and gacc trains on text only", f"Remove the row. {ignoring(name)}")


def require_in_turns(extras: Mapping[str, Any], messages: Sequence[Message]) -> None:
    """Refuses a text beside the conversation that none of its turns holds."""
    names = [name for name in extras if name in _TEXTS]
    if not names:
        return
    turns = "\0".join(strings(list(messages)))
    for name in names:
        value = extras[name]
        is_switch = name in ("reasoning", "thinking") and is_setting(str(value))
        if is_switch or all(text in turns for text in strings(value)):
            continue
        if not all(text in turns for text in strings(parsed(value))):  # A table holds a list as text.
            raise Refused(f"its `{name}` is in none of its turns", f"Move the text into a turn. {ignoring(name)}")
