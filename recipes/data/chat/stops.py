"""The tokens that end a reply, and so stop generation."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from gacc.recipes.data.chat.dialect import Dialect, trial_call
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.template import PLACEHOLDER, Template, Variables
from gacc.recipes.data.chat.texts import shared_length


class Vocabulary(NamedTuple):
    added: Mapping[str, int]
    """The ids of the tokenizer's added tokens, by their text."""
    stops: Sequence[int]
    """The ids at which the model stops by its own settings."""
    eos: int | None
    """The tokenizer's end token."""


class Reply(NamedTuple):
    text: str
    """What the model is to write after its prompt."""
    stop: int
    """The id that it is to write after that."""
    tail: str
    """What the template writes after `text`, if the conversation ends there."""
    cuts: Sequence[int] = ()
    """A place inside each stop token that `text` quotes. Cut there, it is learnt as text and not as a stop."""


_OPENING_PUNCTUATION = re.compile(r"\W+(?=\w)")


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Stops:
    """Finds out, from trial renderings, how a template ends a plain reply and one with tool calls."""

    def __init__(self, template: Template, dialect: Dialect, variables: Variables, vocabulary: Vocabulary) -> None:
        self._template = template
        self._dialect = dialect
        self._variables = variables
        self._vocabulary = vocabulary
        self.added = any_of(vocabulary.added)
        """Matches the tokenizer's added tokens."""

    @cached_property
    def ids(self) -> list[int]:
        """The ends of a plain reply and of a call. An export lists them beside the model's own."""
        if self._after_text is None:
            return []
        return list(dict.fromkeys([self._after_text, self._after_call]))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        stops = {*self._vocabulary.stops, *self.ids}
        return any_of([text for text, id in self._vocabulary.added.items() if id in stops])

    def ended(self, text: str, own_texts: Sequence[str], has_calls: bool) -> Reply:
        """Ends a rendered reply at the template's first stop token, or gives it one. Its own texts may quote some."""
        if not self.ids:
            raise Refused(
                f"no token would stop a reply, since {self._template.name} writes none and the tokenizer has none",
                "Set data.chat_template=chatml, which adds one",
            )
        found = list(self.pattern.finditer(text))
        quoted = sum(len(self.pattern.findall(each)) for each in own_texts)
        if len(found) <= quoted:
            return Reply(text, self.ids[-1] if has_calls else self.ids[0], "", self._cuts(text, found))
        stop = found[quoted]
        body = text[: stop.start()]
        return Reply(body, self._vocabulary.added[stop[0]], text[stop.start() :], self._cuts(body, found[:quoted]))

    def _cuts(self, text: str, quoted: list[re.Match[str]]) -> list[int]:
        """Where to split the stop tokens that a reply quotes, so that they are tokenised as text.

        Those at the very end of the reply stay whole: a data set that ends its texts with one means a stop.
        """
        cuts: list[int] = []
        end = len(text)
        for token in reversed(quoted):
            if not cuts and not text[token.end() : end].strip():
                end = token.start()
                continue
            # Most tokenizers split a text between punctuation and a word anyway.
            punctuation = _OPENING_PUNCTUATION.match(token[0])
            cuts.append(token.start() + (punctuation.end() if punctuation else 1))
        return cuts[::-1]

    @cached_property
    def _after_text(self) -> int | None:
        """The token that ends a plain reply, by the first of these signs that the template gives."""
        vocabulary = self._vocabulary
        question = {"role": "user", "content": "question"}
        answer = {"role": "assistant", "content": PLACEHOLDER}
        at_the_end = self._after([question, answer], self._variables)
        before_a_question = self._after([question, answer, question], self._variables)
        always = self._tokens(at_the_end[: shared_length(at_the_end, before_a_question)])
        for id in always:
            if id in vocabulary.stops or id == vocabulary.eos:
                return id
        if always:
            asked = [self._dialect.adapted(question)]
            prompts = {self._template.attempt(asked, self._variables, each) for each in (False, True)}
            # A template that ignores `add_generation_prompt` may write the next header after every turn.
            return always[0] if len(prompts) == 1 else always[-1]
        if last_only := self._tokens(at_the_end):
            return last_only[0]
        following = self._following(before_a_question)
        if following is not None:
            return following
        is_eos_a_stop = vocabulary.eos in vocabulary.stops or not vocabulary.stops
        return vocabulary.eos if is_eos_a_stop else vocabulary.stops[0]

    @cached_property
    def _after_call(self) -> int:
        """The token that ends a reply with tool calls."""
        assert self._after_text is not None
        question = {"role": "user", "content": "question"}
        variables = self._dialect.with_tools
        one = self._tokens(self._after([question, trial_call(1)], variables))
        for id in one:
            if id in self._vocabulary.stops or id == self._after_text:
                return id
        result = {"role": "tool", "tool_call_id": "call00000", "content": "result"}
        with_result = self._tokens(self._after([question, trial_call(1), result], variables))
        following = with_result[len(one) :]
        if following and following[0] in self._vocabulary.stops:
            return following[0]
        two = self._tokens(self._after([question, trial_call(2)], variables))
        is_end_of_reply = bool(one) and two.count(one[-1]) <= 1  # Otherwise it ends each call.
        return one[-1] if is_end_of_reply else self._after_text

    def _following(self, text: str) -> int | None:
        """The token that opens the next turn, if the model stops at it."""
        token = self.added.match(text.lstrip())
        id = self._vocabulary.added[token[0]] if token else None
        return id if id in self._vocabulary.stops else None

    def _after(self, messages: list[Message], variables: Variables) -> str:
        """What the template writes after the first placeholder."""
        adapted = [self._dialect.adapted(message) for message in messages]
        return self._template.attempt(adapted, variables).partition(PLACEHOLDER)[2]

    def _tokens(self, text: str) -> list[int]:
        return [self._vocabulary.added[token] for token in self.added.findall(text)]
