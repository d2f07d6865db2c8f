"""Finding the assistant's turns in one rendering of a conversation, for a run of an earlier edition.

The conversation is rendered again with a placeholder for one turn's content. What comes before and after that is then
the same in both texts, whatever the template did to the turn and whatever any turn quotes. So nothing is ever searched
for in the row's own texts.
"""

import contextlib
import json
from collections.abc import Collection, Sequence
from typing import Any

from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.released.template import Template, with_arguments
from gacc.recipes.data.chat.stops import any_of
from gacc.recipes.data.chat.template import PLACEHOLDER, unused_placeholder
from gacc.recipes.data.chat.texts import shared_length

Span = tuple[int, int]
"""A start and an end, in characters."""

_NEAR = 100
"""More characters than a special token has."""


class Turns:
    def __init__(self, template: Template, added_tokens: Collection[str], eos: str | None) -> None:
        """Learns from a small conversation how the template opens and closes a reply."""
        self._template = template
        self._token = any_of(added_tokens)
        self.header = ""
        self._opening = ""
        self._closing = ""
        self.end_token: str | None = None
        """The token that ends a reply, if one does."""
        with contextlib.suppress(Refused):  # One that fails here is named with the first row that it fails on.
            self._probe(eos)

    def _probe(self, eos: str | None) -> None:
        question = [{"role": "user", "content": "question"}]
        asked = self._template.render(question)
        prompted = self._template.render(question, as_prompt=True)
        answered = [*question, _plain("assistant", PLACEHOLDER)]
        before, _, after = self._template.render(answered).partition(PLACEHOLDER)
        end = self._shared(prompted, before)
        # A reply opens with what the template writes after the prompt, such as an empty thinking block.
        self.header = before[self._shared(asked, before) : end]
        self._opening = before[end:]
        if prompted == asked and not self._opening.isspace():  # It writes no prompt, so that is the header.
            self.header = self._opening
            self._opening = ""
        if found := self._token.search(after):
            self.end_token = found[0]
            self._closing = after[: found.end()]
            goes_on = self._template.render(answered + question).partition(PLACEHOLDER)[2]
            if eos and all(text.startswith(self._closing + eos) for text in (after, goes_on)):  # It takes both.
                self.end_token = eos
                self._closing += eos

    def spans(self, messages: list[Message], tools: list[Any] | None, text: str, turns: Sequence[int]) -> list[Span]:
        """Where those turns lie in `text`, from after the header through the end token."""
        placeholder = unused_placeholder(text)
        if len(turns) > 1:
            found = self._verbatim(messages, tools, text, turns, placeholder)
            if found:
                return found
        return [self._span(messages, tools, text, turn, placeholder) for turn in turns]

    def _verbatim(
        self, messages: list[Message], tools: list[Any] | None, text: str, turns: Sequence[int], placeholder: str
    ) -> list[Span] | None:
        """All the spans from one rendering, if the template at most trims the turns. Most conversations end here."""
        if not all(isinstance(messages[turn]["content"], str) and "tool_calls" not in messages[turn] for turn in turns):
            return None
        replaced = list(messages)
        for turn in turns:
            replaced[turn] = _plain(messages[turn]["role"], placeholder)
        pieces = self._template.render(replaced, tools).split(placeholder)
        if len(pieces) != len(turns) + 1 or not text.startswith(pieces[0]):
            return None
        spans = []
        at = len(pieces[0])
        for turn, before, after in zip(turns, pieces, pieces[1:], strict=False):
            content = messages[turn]["content"]
            if text.startswith(content + after, at):
                body = content
            elif text.startswith(content.strip() + after, at):
                body = content.strip()
            else:
                return None
            spans.append((at - self._opened(before), at + len(body) + self._closed(after)))
            at += len(body) + len(after)
        return spans if at == len(text) else None

    def _span(self, messages: list[Message], tools: list[Any] | None, text: str, turn: int, placeholder: str) -> Span:
        message = messages[turn]
        earlier = messages[:turn]
        replaced = _with_placeholders(message, placeholder)
        whole = self._template.render([*earlier, replaced, *messages[turn + 1 :]], tools)
        if placeholder not in whole:
            what = "the tool calls of " if "tool_calls" in message else ""
            raise Refused(f"{self._template.name} does not write {what}turn {turn + 1}")
        before = whole.partition(placeholder)[0]
        after = whole.rpartition(placeholder)[2]
        closing = self._closed(after)
        if "tool_calls" in message:  # The template's own text around a call belongs to the turn.
            last = self._template.render([*earlier, replaced], tools)
            plain = self._template.render([*earlier, _plain("assistant", placeholder)], tools)
            before_call = last.partition(placeholder)[0][self._shared(plain, last) :]
            before = before.removesuffix(before_call)
            closing = self._closed_call(after, last.rpartition(placeholder)[2])
        start = min(len(before) - self._opened(before), self._agreed(before, text))
        rest = after[closing:]
        if not text.endswith(rest) or start > len(text) - len(rest):
            raise Refused(f"{self._template.name} writes turn {turn + 1} so that its end cannot be found")
        return start, len(text) - len(rest)

    def _agreed(self, before: str, text: str) -> int:
        """How far the two texts agree, which must be into the turn's header."""
        agreed = self._shared(before, text)
        if self.header and agreed <= before.rfind(self.header):
            raise Refused(f"{self._template.name} rewrites the text before a reply, so its start cannot be found")
        return agreed

    def _shared(self, one: str, other: str) -> int:
        """The length of the start that two texts share, short of any token that they share only a part of."""
        length = shared_length(one, other)
        shared = length
        for text in one, other:
            for token in self._token.finditer(text, length - _NEAR, length + _NEAR):
                if token.start() < length < token.end():
                    shared = min(shared, token.start())
        return shared

    def _opened(self, before: str) -> int:
        """How many characters at the end of `before` the reply itself begins with."""
        return len(self._opening) if before.endswith(self.header + self._opening) else 0

    def _closed(self, after: str) -> int:
        """How many characters at the start of `after` end the reply."""
        if self._closing and after.startswith(self._closing):
            return len(self._closing)
        token = self._token.match(after, len(after) - len(after.lstrip()))
        return token.end() if token else 0

    def _closed_call(self, after: str, at_the_end: str) -> int:
        """How many characters at the start of `after` end a call, which `at_the_end` follows in a last turn."""
        if not self.end_token or self.end_token not in at_the_end:
            return self._shared(after, at_the_end.rstrip())
        head = at_the_end.partition(self.end_token)[0]
        closing = self._shared(after, head + self.end_token)
        if closing == len(head):  # The end token may be another in the middle of a conversation.
            closing += self._closed(after[closing:])
        return closing


def _plain(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_placeholders(message: Message, placeholder: str) -> Message:
    """A turn with placeholders for all that it says. Calls keep their names and ids, which other turns may repeat."""
    if "tool_calls" not in message:
        if message["role"] == "assistant":
            return _plain("assistant", placeholder)
        return message | {"content": placeholder}

    def arguments(old: Any) -> Any:
        return json.dumps({placeholder: placeholder}) if isinstance(old, str) else {placeholder: placeholder}

    calls = [with_arguments(call, arguments) for call in message["tool_calls"]]
    content = placeholder if message["content"] else message["content"]
    return {"role": message["role"], "content": content, "tool_calls": calls}
