"""Rendering a chat template as `transformers` does, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gacc.launcher.errors import InputError
from gacc.recipes.chat.forms import Message


class Refused(Exception):
    """Why a template cannot render a conversation."""


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`. The turns are found without it, since templates differ in what they enclose."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it keeps the keys' order and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(self, text: str, name: str, tokens: Mapping[str, str], today: datetime) -> None:
        """Takes what messages call the template, the tokenizer's named tokens, and the date that it may write."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(tokens, raise_exception=_raise, strftime_now=today.strftime)
        try:
            self._compiled = sandbox.from_string(text)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            raise InputError(
                f"{name}, line {getattr(error, 'lineno', 1)}: not a valid Jinja template: {error}"
            ) from None
        self.name = name

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, prompts: bool = False) -> str:
        """The conversation's text. With `prompts`, it ends with the header of a reply."""
        try:
            return self._compiled.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompts)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Refused(f"{self.name} fails on it: {str(error)[:500].rstrip('.') or type(error).__name__}") from None

    def prepared(self, messages: Sequence[Message], tools: list[Any] | None) -> tuple[list[Message], str]:
        """The messages in a form that this template takes, and their text.

        Parts of a text are joined unless it reads them. Only if it then fails does null content become empty, and a
        call's arguments, saved as JSON text, an object.
        """
        ready = [self._joined(message) for message in messages]
        try:
            return ready, self.render(ready, tools)
        except Refused:
            if (mended := list(map(_mended, ready))) == ready:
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
        found, parts = set(), [{"type": "text", "text": "first part"}, {"type": "text", "text": "second part"}]
        for roles in (("user",), ("user", "assistant"), ("system", "user")):
            role = "system" if "system" in roles else roles[-1]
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
