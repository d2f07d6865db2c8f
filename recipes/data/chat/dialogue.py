"""One conversation with the template that renders it."""

from collections.abc import Sequence
from functools import cached_property

from gacc.recipes.data.chat.dialect import Dialect
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.serving import Request
from gacc.recipes.data.chat.stops import Stops, Vocabulary
from gacc.recipes.data.chat.template import Template, Variables, unused_placeholder


class ChatFormat:
    """A template with the run's variables, and what trial renderings show of it."""

    def __init__(self, template: Template, variables: Variables, vocabulary: Vocabulary) -> None:
        self.template = template
        self.variables = variables
        self.dialect = Dialect(template, variables)
        self.stops = Stops(template, self.dialect, variables, vocabulary)


class Dialogue:
    def __init__(self, format: ChatFormat, request: Request) -> None:
        self.format = format
        self.request = request
        self.template = format.template
        self.turns = request.messages
        """The messages in a server's form."""
        self.messages = [format.dialect.adapted(message) for message in request.messages]
        """The messages as the template takes them."""
        self.variables = {**format.variables, **request.variables}

    @cached_property
    def placeholder(self) -> str:
        """A placeholder for trial renderings that the conversation does not hold."""
        text = repr((self.turns, self.variables))
        return unused_placeholder(text)

    def render(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return self.template.render(messages, self.variables, as_prompt)

    def attempt(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return self.template.attempt(messages, self.variables, as_prompt)

    def prompt(self, turn: int) -> str:
        """What a server renders before the model writes this turn. One past the last, it is the whole conversation."""
        return self.render(self.messages[:turn], as_prompt=turn < len(self.messages))

    def through(self, turn: int) -> str:
        """The conversation as if it ended with this turn."""
        return self.render(self.messages[: turn + 1])

    def replacing(self, turn: int, message: Message) -> list[Message]:
        """The template's messages, with one in a server's form in place of a turn."""
        return [*self.messages[:turn], self.format.dialect.adapted(message), *self.messages[turn + 1 :]]
