"""The forms that conversations are saved in, each read as a list of messages."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import extras, messages
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.values import as_list, as_text, is_nan, parsed
from gacc.recipes.data.formats.rows import Document, Fields, Kind, folded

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

    def _forms(self) -> Sequence[tuple[str, ...]]:
        return _FORMS if self.text == "text" else [(folded(self.text),)]

    def marks(self) -> Sequence[str]:
        return [form[0] for form in self._forms()]

    def reads_as_json(self) -> bool:
        return True

    def find(self, names: Sequence[str], where: str) -> list[int]:
        known = [None if name in self.ignored else name for name in map(folded, names)]
        if not (forms := [form for form in self._forms() if form[0] in known and form[-1] in known]):
            need = _HELP if self.text == "text" else f"data.text_field={self.text} names none of them."
            raise InputError(f"{where}: there is no conversation in the fields {', '.join(names[:20])[:400]}. {need}")
        wanted = {"tools", *(name for form in forms for name in form)}
        places = [place for place, name in enumerate(known) if name in wanted or name in extras.NAMES]
        if twice := [known[place] for place in places if known.count(known[place]) > 1]:
            raise InputError(f"{where}: {known.count(twice[0])} fields are called {twice[0]!r}. Rename all but one.")
        return places

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], kind: Kind
    ) -> Document:
        named = zip(names, values, strict=True)
        row = {folded(name): value for name, value in named if value is not None and not is_nan(value)}
        try:
            for form in self._forms():
                if form[0] in row and form[-1] in row and (row[form[0]] or row[form[-1]]):
                    return Document((), None, where, record=self._conversation(row, form, kind))
            raise Refused("its conversation is null or empty")
        except Refused as problem:
            raise InputError(f"{where}: {problem}") from None

    def _conversation(self, row: Mapping[str, Any], form: tuple[str, ...], kind: Kind) -> Conversation:
        prompt: list[Any] = []
        if len(form) == 1:
            turns = as_list(row[form[0]], form[0])
        elif form[0] == "prompt":
            prompt = _side(row["prompt"], "user", kind)
            turns = prompt + _side(row[form[1]], "assistant", kind)
        else:
            turns = _alpaca(row, form[1])
        if not turns:
            raise Refused("its conversation is null or empty")
        if len(turns) > MAX_TURNS:
            raise Refused(f"it has {len(turns):,} turns, and the limit is {MAX_TURNS:,}")
        read = [messages.read(turn, number, self.ignored) for number, turn in enumerate(turns, start=1)]
        tools = as_list(row["tools"], "tools") if "tools" in row else None
        others = {name: value for name, value in row.items() if name in extras.NAMES and name not in form}
        conversation = Conversation(read, tools or None, len(prompt), others, self.ignored)
        return with_system(conversation, "system")


def with_system(conversation: Conversation, field: str) -> Conversation:
    """The conversation with the text of one of its extras as a system turn, unless it has one."""
    system = as_text(conversation.extras.get(field, ""), field)
    if not system or conversation.messages[0]["role"] == "system":
        return conversation
    turns = [{"role": "system", "content": system}, *conversation.messages]
    return conversation._replace(messages=turns, prompt_turns=conversation.prompt_turns + 1)


def _side(value: Any, role: str, kind: Kind) -> list[Any]:
    """A prompt or a completion, which is a text or messages."""
    turns = parsed(value) if kind == "cells" and value.startswith("[") else value
    if turns and isinstance(turns, list) and all(isinstance(x, dict) and {"role", "from"} & x.keys() for x in turns):
        return turns
    return [value if isinstance(value, dict) else {"role": role, "content": value}]


def _alpaca(row: Mapping[str, Any], answer: str) -> list[Message]:
    """Dolly's rows have `response` for `output`, and `context` for `input`."""
    question = ("instruction", "input", "context") if answer == "response" else ("instruction", "input")
    asked = "\n".join(filter(None, (as_text(row.get(name, ""), name) for name in question)))
    pairs = [*as_list(row.get("history", []), "history"), [asked, row[answer]]]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Refused("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
