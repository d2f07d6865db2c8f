"""The forms that conversations are saved in, each read as a list of messages."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import extras, messages, padding
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.values import as_list, as_text, is_nan, parsed
from gacc.recipes.data.formats.rows import Document, Fields, Storage, folded
from gacc.recipes.settings import Data

MAX_TURNS = 2000

_FORMS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
)
_HELP = (
    'A row needs `messages`, as in {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": '
    '"..."}]}, or `conversations`, or `prompt` with `completion`, or `instruction` with `output` or `response`.'
)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    prompt_turns: int
    """How many of the first turns the row calls its prompt. The assistant's among them are only context."""
    extras: Mapping[str, Any]
    """The row's other fields that bear on the conversation."""
    ignored: Collection[str]
    """The folded names of the fields to pass over."""


class ChatFields(Fields):
    """Takes a conversation from each row. `text`, unless it has its default, names the field of its messages."""

    example: ClassVar[str] = "conversations, as in data.path=chats.jsonl"

    @classmethod
    def from_keys(cls, data: Data) -> Self:
        return cls(data.text_field, encoding=data.encoding, ignored=tuple(map(folded, data.ignore_fields)))

    def _forms(self) -> Sequence[tuple[str, ...]]:
        return _FORMS if self.text == "text" else [(folded(self.text),)]

    def main_names(self) -> Sequence[str]:
        return [form[0] for form in self._forms()]

    def reads_as_json(self) -> bool:
        return True

    def find(self, names: Sequence[str], where: str) -> list[int]:
        known = self._known(names)
        forms = [form for form in self._forms() if form[0] in known and form[-1] in known]
        if not forms:
            need = _HELP if self.text == "text" else f"data.text_field={self.text} names none of them."
            if "chosen" in known and "rejected" in known:
                need = f"For pairs of replies, use +recipe=dpo. {need}"
            raise InputError(f"{where}: there is no conversation in the fields {listed(names)}. {need}")
        return self._places(known, set().union(*forms), where)

    def _known(self, names: Sequence[str]) -> list[str | None]:
        """The folded names, with None for each that is ignored."""
        return [None if name in self.ignored else name for name in map(folded, names)]

    def _places(self, known: list[str | None], wanted: Collection[str], where: str) -> list[int]:
        """The places of the `wanted` fields, and of those that bear on any conversation."""
        places = [place for place, name in enumerate(known) if name in (*wanted, "tools") or name in extras.NAMES]
        for place in places:
            count = known.count(known[place])
            if count > 1:
                raise InputError(f"{where}: {count} fields are called {known[place]!r}. Rename all but one.")
        return places

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], storage: Storage
    ) -> Document:
        named = zip(names, values, strict=True)
        row = {folded(name): value for name, value in named if value is not None and not is_nan(value)}
        try:
            return Document((), None, where, record=self._record(row, storage, classes))
        except Refused as problem:
            raise InputError(f"{where}: {problem}") from None

    def _record(self, row: Mapping[str, Any], storage: Storage, classes: Sequence[str]) -> Any:
        for form in self._forms():
            if form[0] in row and form[-1] in row and (row[form[0]] or row[form[-1]]):
                return self._conversation(row, form, storage)
        raise Refused("its conversation is null or empty")

    def _conversation(self, row: Mapping[str, Any], form: tuple[str, ...], storage: Storage) -> Conversation:
        prompt: list[Any] = []
        if len(form) == 1:
            turns = as_list(row[form[0]], form[0])
        elif form[0] == "prompt":
            prompt = side(row["prompt"], "user", storage)
            turns = prompt + side(row[form[1]], "assistant", storage)
        else:
            turns = [*alpaca_prompt(row, has_context=form[1] == "response"), _turn("assistant", row[form[1]])]
        return self._of_turns(row, turns, len(prompt), form)

    def _of_turns(self, row: Mapping[str, Any], turns: list[Any], prompt: int, used: Collection[str]) -> Conversation:
        """The conversation of `turns`, of which that many are the prompt, and of the row's fields but the `used`."""
        if not turns:
            raise Refused("its conversation is null or empty")
        if len(turns) > MAX_TURNS:
            raise Refused(f"it has {len(turns):,} turns, and the limit is {MAX_TURNS:,}")
        read = self._messages(turns)
        tools_field = "tools" if row.get("tools") else "functions"  # The name in OpenAI's older API.
        if row.get(tools_field) or any(map(_has_calls, read)):
            turns, tools = self._without_padding(turns, row.get(tools_field), tools_field)
            read = self._messages(turns)
            if tools_field in row:
                row = {**row, tools_field: tools}
        others = {name: value for name, value in row.items() if name in extras.NAMES and name not in used}
        tools = as_list(row.get("tools"), "tools")
        conversation = Conversation(read, tools or None, prompt, others, self.ignored)
        return with_system(conversation, "system")

    def _messages(self, turns: list[Any]) -> list[Message]:
        return [messages.read(turn, number, self.ignored) for number, turn in enumerate(turns, start=1)]

    def _without_padding(self, turns: list[Any], tools: Any, field: str) -> tuple[list[Any], Any]:
        return padding.without_padding(turns, tools, field)


def _has_calls(message: Message) -> bool:
    return "tool_calls" in message or "function_call" in message


def with_system(conversation: Conversation, field: str) -> Conversation:
    """The conversation with the text of one of its extras as a system turn, unless it has one."""
    system = as_text(conversation.extras.get(field, ""), field)
    if not system or conversation.messages[0]["role"] == "system":
        return conversation
    turns = [{"role": "system", "content": system}, *conversation.messages]
    return conversation._replace(messages=turns, prompt_turns=conversation.prompt_turns + 1)


def side(value: Any, role: str, storage: Storage) -> list[Any]:
    """A prompt or a completion, which is a text or messages."""
    turns = parsed(value) if storage == "cells" and value.startswith("[") else value
    if turns and isinstance(turns, list) and all(map(is_turn, turns)):
        return turns
    return [value if isinstance(value, dict) else _turn(role, value)]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def alpaca_prompt(row: Mapping[str, Any], has_context: bool = False) -> list[Message]:
    """The turns before the answer. Dolly's rows have `response` for `output`, and `context` for `input`."""
    question = ("instruction", "input", "context") if has_context else ("instruction", "input")
    parts = [as_text(row.get(name, ""), name) for name in question]
    asked = "\n".join(part for part in parts if part)
    pairs = as_list(row.get("history", []), "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Refused("its history is not a list of [question, answer] pairs")
    turns = []
    for user_text, reply in pairs:
        turns += [_turn("user", user_text), _turn("assistant", reply)]
    return [*turns, _turn("user", asked)]


def listed(names: Sequence[str]) -> str:
    """A row's first fields, for a message."""
    return ", ".join(names[:20])[:400]
