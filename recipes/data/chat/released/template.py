"""Rendering a row as it was saved, for a run of an earlier edition."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from gacc.recipes.data.chat import template
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused


class Template:
    def __init__(self, own: template.Template) -> None:
        self._own = own
        self.name = own.name

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, as_prompt: bool = False) -> str:
        return self._own.render(messages, {"tools": tools}, as_prompt)

    def prepared(self, messages: Sequence[Message], tools: list[Any] | None) -> tuple[list[Message], str]:
        """The messages in a form that this template takes, and their text.

        Parts of a text are joined unless it reads them. Only if it then fails does null content become empty, and a
        call's arguments, saved as JSON text, an object.
        """
        ready = [self._joined(message) for message in messages]
        try:
            return ready, self.render(ready, tools)
        except Refused:
            mended = [_mended(message) for message in ready]
            if mended == ready:
                raise
        return mended, self.render(mended, tools)

    def _joined(self, message: Message) -> Message:
        content = message["content"]
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content)
        if not is_parts or message["role"] in self._roles_with_parts:
            return message
        return message | {"content": "".join(part["text"] for part in content)}

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles whose content may be a list of parts. For the others it would fail, or print or skip the list."""
        found = set()
        parts = [{"type": "text", "text": "first part"}, {"type": "text", "text": "second part"}]
        contexts = {"user": ("user",), "assistant": ("user", "assistant"), "system": ("system", "user")}
        for role, roles in contexts.items():
            try:
                text = self.render([{"role": each, "content": parts if each == role else "a"} for each in roles])
            except Refused:
                continue
            if "first part" in text and "second part" in text and "'type'" not in text:
                found.add(role)
        return found


def _mended(message: Message) -> Message:
    mended = message | {"content": message["content"] or ""}
    if "tool_calls" in message:
        mended["tool_calls"] = [with_arguments(call, _as_object) for call in message["tool_calls"]]
    return mended


def with_arguments(call: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A tool call, which may or may not nest its name and arguments under `function`, with other arguments."""
    if "function" in call:
        return {**call, "function": with_arguments(call["function"], change)}
    return {**call, "arguments": change(call.get("arguments", {}))}


def _as_object(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, TypeError, RecursionError):
        return arguments
