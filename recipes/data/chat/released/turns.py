"""Finding the assistant's turns in one rendering of a conversation, for a run of an earlier edition.

The conversation is rendered again with a mark in place of one turn's content. What comes before and after the mark is
then the same in both texts, whatever the template did to that turn and whatever any turn quotes. So nothing is ever
searched for in what the people wrote.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.released.template import Template, with_arguments

Span = tuple[int, int]
"""A start and an end, in characters."""

_MARK = 9081726354
"""Digits, which no filter of a template changes."""
_NEAR = 100
"""More characters than a special token has."""


class Turns:
    def __init__(self, template: Template, added_tokens: Collection[str], eos: str | None) -> None:
        """Learns from a small conversation how the template opens and closes a reply."""
        self._template = template
        self._token = re.compile("|".join(map(re.escape, sorted(added_tokens, key=len, reverse=True))) or "(?!)")
        self.header = self._opening = self._closing = ""
        self.end_token: str | None = None
        """The token that ends a reply, if one does."""
        with contextlib.suppress(Refused):  # One that fails here is named with the first row that it fails on.
            self._probe(eos)

    def _probe(self, eos: str | None) -> None:
        question = [{"role": "user", "content": "question"}]
        asked, prompted = (self._template.render(question, prompts=prompts) for prompts in (False, True))
        answered = [*question, _plain("assistant", str(_MARK))]
        before, _, after = self._template.render(answered).partition(str(_MARK))
        end = self._shared(prompted, before)
        # A reply opens with what the template writes after the prompt, such as an empty thinking block.
        self.header, self._opening = before[self._shared(asked, before) : end], before[end:]
        if prompted == asked and not self._opening.isspace():  # It writes no prompt, so that is the header.
            self.header, self._opening = self._opening, ""
        if found := self._token.search(after):
            self.end_token, self._closing = found[0], after[: found.end()]
            goes_on = self._template.render(answered + question).partition(str(_MARK))[2]
            if eos and all(text.startswith(self._closing + eos) for text in (after, goes_on)):  # It takes both.
                self.end_token, self._closing = eos, self._closing + eos

    def spans(self, messages: list[Message], tools: list[Any] | None, text: str, turns: Sequence[int]) -> list[Span]:
        """Where those turns lie in `text`, from after the header through the end token."""
        mark = next(mark for mark in map(str, itertools.count(_MARK)) if mark not in text)
        if len(turns) > 1 and (found := self._verbatim(messages, tools, text, turns, mark)):
            return found
        return [self._span(messages, tools, text, turn, mark) for turn in turns]

    def _verbatim(
        self, messages: list[Message], tools: list[Any] | None, text: str, turns: Sequence[int], mark: str
    ) -> list[Span] | None:
        """All the spans from one rendering, if the template at most trims the turns. Most conversations end here."""
        if not all(isinstance(messages[turn]["content"], str) and "tool_calls" not in messages[turn] for turn in turns):
            return None
        marked = list(messages)
        for turn in turns:
            marked[turn] = _plain(messages[turn]["role"], mark)
        pieces = self._template.render(marked, tools).split(mark)
        if len(pieces) != len(turns) + 1 or not text.startswith(pieces[0]):
            return None
        spans, at = [], len(pieces[0])
        for turn, before, after in zip(turns, pieces, pieces[1:], strict=False):
            content = messages[turn]["content"]
            if (body := next((x for x in (content, content.strip()) if text.startswith(x + after, at)), None)) is None:
                return None
            spans.append((at - self._opened(before), at + len(body) + self._closed(after)))
            at += len(body) + len(after)
        return spans if at == len(text) else None

    def _span(self, messages: list[Message], tools: list[Any] | None, text: str, turn: int, mark: str) -> Span:
        message, earlier = messages[turn], messages[:turn]
        marked = _marked(message, mark)
        whole = self._template.render([*earlier, marked, *messages[turn + 1 :]], tools)
        if mark not in whole:
            what = "the tool calls of " if "tool_calls" in message else ""
            raise Refused(f"{self._template.name} does not write {what}turn {turn + 1}")
        before, after = whole.partition(mark)[0], whole.rpartition(mark)[2]
        closing = self._closed(after)
        if "tool_calls" in message:  # The template's own text around a call belongs to the turn.
            last, plain = (self._template.render([*earlier, x], tools) for x in (marked, _plain("assistant", mark)))
            before = before.removesuffix(last.partition(mark)[0][self._shared(plain, last) :])
            tail = last.rpartition(mark)[2]
            head, token, _ = tail.partition(self.end_token) if self.end_token else (tail, "", "")
            closing = self._shared(after, head + token if token else tail.rstrip())
            if token and closing == len(head):  # The end token may be another in the middle of a conversation.
                closing += self._closed(after[closing:])
        start, rest = min(len(before) - self._opened(before), self._agreed(before, text)), after[closing:]
        if not text.endswith(rest) or start > len(text) - len(rest):
            raise Refused(f"{self._template.name} writes turn {turn + 1} so that its end cannot be found")
        return start, len(text) - len(rest)

    def _agreed(self, before: str, text: str) -> int:
        """How far the two texts agree, which must be into the turn's header."""
        if (agreed := self._shared(before, text)) <= before.rfind(self.header) and self.header:
            raise Refused(f"{self._template.name} rewrites the text before a reply, so its start cannot be found")
        return agreed

    def _shared(self, one: str, other: str) -> int:
        """The length of the start that two texts share, short of any token that they share only a part of."""
        length = len(os.path.commonprefix([one, other]))  # noqa: RUF071  (These are no paths.)
        near = (token for text in (one, other) for token in self._token.finditer(text, length - _NEAR, length + _NEAR))
        return min((token.start() for token in near if token.start() < length < token.end()), default=length)

    def _opened(self, before: str) -> int:
        """How many characters at the end of `before` the reply itself begins with."""
        return len(self._opening) if before.endswith(self.header + self._opening) else 0

    def _closed(self, after: str) -> int:
        """How many characters at the start of `after` end the reply."""
        if self._closing and after.startswith(self._closing):
            return len(self._closing)
        token = self._token.match(after, len(after) - len(after.lstrip()))
        return token.end() if token else 0


def _plain(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _marked(message: Message, mark: str) -> Message:
    """A turn with marks for all that it says. Calls keep their names and ids, which other turns may repeat."""
    if "tool_calls" not in message:
        return (_plain("assistant", "") if message["role"] == "assistant" else message) | {"content": mark}

    def arguments(old: Any) -> Any:
        return json.dumps({mark: mark}) if isinstance(old, str) else {mark: mark}

    calls = [with_arguments(call, arguments) for call in message["tool_calls"]]
    return {"role": message["role"], "content": message["content"] and mark, "tool_calls": calls}
