"""What a template needs beyond a server's form, as trial renderings show: text or parts, and the form of a call."""

import itertools
import json
from functools import cached_property
from typing import Any, NamedTuple

from gacc.recipes.data.chat.messages import Message, said
from gacc.recipes.data.chat.template import MARK, Template, Variables

_CONTEXTS = {"user": ("user",), "assistant": ("user", "assistant"), "system": ("system", "user")}
_CONTEXTS["developer"] = ("developer", "user")
"""For each role, the shortest conversation that has it."""
_PARAMETERS = {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": "trial", "description": "A trial.", "parameters": _PARAMETERS}


class CallForm(NamedTuple):
    text_arguments: bool
    null_content: bool


class Dialect:
    def __init__(self, template: Template, variables: Variables) -> None:
        self._template = template
        self._variables = variables
        self.with_tools = {**variables, "tools": [{"type": "function", "function": _TOOL}]}
        """The variables of a trial with calls."""

    def adapted(self, message: Message) -> Message:
        """A message in a server's form, as this template takes it."""
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        role = message["role"]
        content = message["content"]
        if isinstance(content, str):
            if role in self._needs_parts:
                message = message | {"content": _parts(content) if content else []}
        elif role not in self._reads_parts:
            message = message | {"content": "\n".join(said(message))}
        return _in_form(message, self._call_form) if "tool_calls" in message else message

    @cached_property
    def writes_parameters(self) -> bool:
        """Whether it shows the parameters of a tool."""
        question = self.adapted({"role": "user", "content": "question"})
        return "trial_key" in self._template.attempt([question], self.with_tools, prompts=True)

    @cached_property
    def _knows_developer(self) -> bool:
        return self._writes("developer", MARK) or "developer" in self._needs_parts

    @cached_property
    def _reads_parts(self) -> set[str]:
        return {role for role in _CONTEXTS if self._writes(role, _parts(MARK, MARK), times=2)}

    @cached_property
    def _needs_parts(self) -> set[str]:
        """The roles for which it writes no plain text, as the templates of some vision models do."""
        return {role for role in _CONTEXTS if not self._writes(role, MARK) and self._writes(role, _parts(MARK))}

    def _writes(self, role: str, content: Any, times: int = 1) -> bool:
        for other in "a", _parts("a"):
            messages = [{"role": each, "content": content if each == role else other} for each in _CONTEXTS[role]]
            text = self._template.attempt(messages, self._variables)
            if text.count(MARK) >= times and f"'{MARK}'" not in text:  # In quotes, it has printed the list.
                return True
        return False

    @cached_property
    def _call_form(self) -> CallForm:
        """A server's form, unless the template then fails, skips the call or prints its arguments as Python."""
        question = self.adapted({"role": "user", "content": "question"})
        for form in itertools.starmap(CallForm, itertools.product((False, True), repeat=2)):
            text = self._template.attempt([question, _in_form(trial_call(1), form)], self.with_tools)
            if MARK in text and f"{{'key': '{MARK}'}}" not in text:
                return form
        return CallForm(text_arguments=False, null_content=False)


def trial_call(count: int) -> Message:
    function = {"name": _TOOL["name"], "arguments": {"key": MARK}}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _in_form(message: Message, form: CallForm) -> Message:
    if form.null_content:
        message = message | {"content": message["content"] or None}
    if form.text_arguments:
        message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
