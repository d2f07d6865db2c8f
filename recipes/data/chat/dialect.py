"""What a template needs beyond a server's form, as trial renderings show: text or parts, and the form of a call."""

import json
from functools import cached_property
from typing import Any, NamedTuple

from gacc.recipes.data.chat.messages import Message, content_text
from gacc.recipes.data.chat.template import PLACEHOLDER, Template, Variables

_CONTEXTS = {
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "system": ("system", "user"),
    "developer": ("developer", "user"),
}
"""For each role, the shortest conversation that has it."""
_PARAMETERS = {"type": "object", "properties": {"trial_key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": "trial", "description": "A trial.", "parameters": _PARAMETERS}


class CallForm(NamedTuple):
    text_arguments: bool
    null_content: bool


_CALL_FORMS = (
    CallForm(text_arguments=False, null_content=False),  # A server's.
    CallForm(text_arguments=False, null_content=True),
    CallForm(text_arguments=True, null_content=False),
    CallForm(text_arguments=True, null_content=True),
)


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
            message = message | {"content": content_text(message)}
        return _in_form(message, self._call_form) if "tool_calls" in message else message

    @cached_property
    def writes_parameters(self) -> bool:
        """Whether it shows the parameters of a tool."""
        question = self.adapted({"role": "user", "content": "question"})
        return "trial_key" in self._template.attempt([question], self.with_tools, as_prompt=True)

    @cached_property
    def _knows_developer(self) -> bool:
        return self._writes("developer", PLACEHOLDER) or "developer" in self._needs_parts

    @cached_property
    def _reads_parts(self) -> set[str]:
        return {role for role in _CONTEXTS if self._writes(role, _parts(PLACEHOLDER, PLACEHOLDER), times=2)}

    @cached_property
    def _needs_parts(self) -> set[str]:
        """The roles for which it writes no plain text, as the templates of some vision models do."""
        return {
            role
            for role in _CONTEXTS
            if not self._writes(role, PLACEHOLDER) and self._writes(role, _parts(PLACEHOLDER))
        }

    def _writes(self, role: str, content: Any, times: int = 1) -> bool:
        """Whether the template writes the placeholder in a turn's `content`, at least that many `times`."""
        for other in "a", _parts("a"):
            messages = [{"role": each, "content": content if each == role else other} for each in _CONTEXTS[role]]
            text = self._template.attempt(messages, self._variables)
            has_printed_the_list = f"'{PLACEHOLDER}'" in text
            if text.count(PLACEHOLDER) >= times and not has_printed_the_list:
                return True
        return False

    @cached_property
    def _call_form(self) -> CallForm:
        """A server's form, unless the template then fails, skips the call or prints its arguments as Python."""
        question = self.adapted({"role": "user", "content": "question"})
        for form in _CALL_FORMS:
            text = self._template.attempt([question, _in_form(trial_call(1), form)], self.with_tools)
            if PLACEHOLDER in text and f"{{'key': '{PLACEHOLDER}'}}" not in text:
                return form
        return _CALL_FORMS[0]


def trial_call(count: int) -> Message:
    function = {"name": _TOOL["name"], "arguments": {"key": PLACEHOLDER}}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _in_form(message: Message, form: CallForm) -> Message:
    if form.null_content and not message["content"]:
        message = message | {"content": None}
    if form.text_arguments:
        message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
    return message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
