"""A chat template, which renders as it does in `transformers`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
from jinja2 import meta, nodes

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.sandbox import LimitExceeded, Sandbox

Variables = Mapping[str, Any]
"""What a template is given beside the messages, such as `tools` and `enable_thinking`."""

PLACEHOLDER = "9081726354"
"""Stands for a text in a trial rendering. It is made of digits, which no filter of a template changes."""
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "find", "rfind", "index", "count"}
_WAY_OUT = "Mend the row, or set data.chat_template to chatml, another model's name or a Jinja file"


def unused_placeholder(text: str) -> str:
    """A placeholder that `text` does not hold."""
    number = int(PLACEHOLDER)
    while str(number) in text:
        number += 1
    return str(number)


class Runaway(InputError):
    """A template went past a limit. Unlike `Refused`, no trial rendering passes over it."""


class Template:
    def __init__(self, source: str, name: str, tokens: Mapping[str, str], today: datetime) -> None:
        """Takes what messages call the template, the tokenizer's named tokens, and the date that it may write."""
        self.source = source
        self.name = name
        self._sandbox = Sandbox()
        self._sandbox.globals.update(tokens, strftime_now=today.strftime, tools=None, documents=None)
        try:
            self._compiled = self._sandbox.load(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", 1)
            raise InputError(f"{name}, line {line}: not a valid Jinja template: {error}") from None
        self._compiled.globals = dict(self._compiled.globals)  # Each rendering copies them, and a ChainMap is slow.

    def render(self, messages: Sequence[Message], variables: Variables, as_prompt: bool = False) -> str:
        """The conversation's text. With `as_prompt`, it ends with the header of a reply."""
        given = {**variables, "messages": messages, "add_generation_prompt": as_prompt}
        try:
            return self._sandbox.run(self._compiled, given, len(messages))
        except LimitExceeded as limit:
            raise Runaway(
                f"{self.name} {limit}, which is the limit. Mend the template, or name another in data.chat_template, "
                "such as chatml."
            ) from None
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = str(error)[:500].rstrip(".") or type(error).__name__
            raise Refused(f"{self.name} fails on it: {cause}", _WAY_OUT) from None

    def attempt(self, messages: Sequence[Message], variables: Variables, as_prompt: bool = False) -> str:
        """A trial rendering, which is empty if the template fails."""
        try:
            return self.render(messages, variables, as_prompt)
        except Refused:
            return ""

    @cached_property
    def variables(self) -> set[str]:
        """The names that it reads."""
        return {name.name for name in self._tree.find_all(nodes.Name) if name.ctx == "load"}

    @cached_property
    def inputs(self) -> set[str]:
        """The names that it expects from outside: those that it never sets, or sets only if they are undefined."""
        tree = self._tree
        own = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "store"}
        tests = [test for test in tree.find_all(nodes.Test) if test.name in ("defined", "undefined")]
        defaults = [each for each in tree.find_all(nodes.Filter) if each.name == "default"]
        optional = {each.node.name for each in (*tests, *defaults) if isinstance(each.node, nodes.Name)}
        return meta.find_undeclared_variables(tree) - (own - optional)

    @cached_property
    def keywords(self) -> set[str]:
        """The texts that it may look for in what a turn says, such as `</think>` or `/no_think`."""
        looped_over = {loop.target.name for loop in self._tree.find_all(nodes.For) if type(loop.target) is nodes.Name}
        sought: list[nodes.Node] = []
        for comparison in self._tree.find_all(nodes.Compare):
            operand = comparison.ops[0]
            is_key = isinstance(operand.expr, nodes.Name) and operand.expr.name in looped_over
            if operand.op in ("in", "notin") and not is_key:
                sought.append(comparison.expr)
        for call in self._tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
                sought += call.args
        names = {node.name for node in sought if isinstance(node, nodes.Name)}
        for assignment in self._tree.find_all(nodes.Assign):
            if isinstance(assignment.target, nodes.Name) and assignment.target.name in names:
                sought.append(assignment.node)
        for node in list(sought):
            if isinstance(node, nodes.Tuple):
                sought += node.items
        values = (node.value for node in sought if isinstance(node, nodes.Const))
        return {value for value in values if isinstance(value, str) and value.strip()}

    @cached_property
    def _tree(self) -> nodes.Template:
        return self._sandbox.parse(self.source)
