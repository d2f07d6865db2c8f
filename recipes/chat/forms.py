"""The forms that conversations are saved in, each read as the messages that a chat template takes."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gacc.launcher.errors import InputError
from gacc.recipes.chat import exclusions
from gacc.recipes.chat.refusal import Refused
from gacc.recipes.text.formats.rows import Document, Fields, Kind, folded, short

Message = dict[str, Any]

MAX_TURNS = 2000

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
ANSWERS = ("chosen", "completion", "output", "response")
OTHER_TEXTS = ("system", "system_prompt", "context", "reasoning_content", "reasoning", "thinking")
_EXTRAS = {"chat_template_kwargs", "documents", "functions", *MEDIA, *ANSWERS, *OTHER_TEXTS}
_EXTRAS |= {*exclusions.FIELDS, *exclusions.NOT_OBEYED}
"""The fields beside a conversation that bear on it. Any others, such as an id or a source, are not read."""

_FORMS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_OPTIONAL = {"instruction": ("input", "history")}
_PART_TEXTS = ("text", "value", "content", "thinking", "refusal")
"""The keys under which a part of a turn's content may have its text."""
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "model", "bot", "function_call"), "assistant"
)
_HELP = (
    'A row needs `messages`, as in {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": '
    '"..."}]}, or `conversations`, or `prompt` with `completion`, or `instruction` with `output` or `response`.'
)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    unlearnt: frozenset[int]
    """The turns with `weight: 0`."""
    prompt_turns: int
    """How many of the first turns the row calls its prompt. The assistant's among them are only context."""
    extras: Mapping[str, Any]
    """The row's other fields that bear on the conversation."""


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
        wanted = {"tools", *(name for form in forms for name in (*form, *_OPTIONAL.get(form[0], ())))}
        places = [place for place, name in enumerate(known) if name in wanted or name in _EXTRAS]
        if twice := [known[place] for place in places if known.count(known[place]) > 1]:
            raise InputError(f"{where}: {known.count(twice[0])} fields are called {twice[0]!r}. Rename all but one.")
        return places

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], kind: Kind
    ) -> Document:
        row = {folded(name): value for name, value in zip(names, values, strict=True) if value is not None}
        try:
            for form in self._forms():
                if form[0] in row and form[-1] in row and (row[form[0]] or row[form[-1]]):
                    return Document((), None, where, record=_read(row, form, kind))
            raise Refused("its conversation is null or empty")
        except Refused as problem:
            raise InputError(f"{where}: {problem}") from None


def _read(row: Mapping[str, Any], form: tuple[str, ...], kind: Kind) -> Conversation:
    prompt: list[Any] = []
    if form[0] == "prompt":
        prompt, turns = _side(row["prompt"], "user", kind), _side(row["completion"], "assistant", kind)
    elif form[0] == "instruction":
        turns = _alpaca(row, form[1])
    else:
        turns = as_list(row[form[0]], form[0])
    if (count := len(prompt) + len(turns)) > MAX_TURNS:
        raise Refused(f"it has {count:,} turns, and the limit is {MAX_TURNS:,}")
    read = [_message(turn, number) for number, turn in enumerate([*prompt, *turns], start=1)]
    if (system := _text(row.get("system", ""), "system")) and (not read or read[0][0]["role"] != "system"):
        read, prompt = [({"role": "system", "content": system}, True), *read], [system, *prompt]
    unlearnt = frozenset(index for index, (_, is_learnt) in enumerate(read) if not is_learnt)
    if not read:
        raise Refused("its conversation is null or empty")
    tools = as_list(row.get("tools", []), "tools") or None
    extras = {name: value for name, value in row.items() if name in _EXTRAS and name not in form}
    return Conversation([message for message, _ in read], tools, unlearnt, len(prompt), extras)


def _side(value: Any, role: str, kind: Kind) -> list[Any]:
    """A prompt or a completion, which is a text or messages."""
    turns = parsed(value) if kind == "cells" and value.startswith("[") else value
    if turns and isinstance(turns, list) and all(isinstance(x, dict) and {"role", "from"} & x.keys() for x in turns):
        return turns
    return [value if isinstance(value, dict) else {"role": role, "content": value}]


def _alpaca(row: Mapping[str, Any], answer: str) -> list[Message]:
    """Dolly's rows have `response` for `output`, and `context` for `input`."""
    question = ("instruction", "input", "context") if answer == "response" else ("instruction", "input")
    asked = "\n".join(filter(None, (_text(row.get(name, ""), name) for name in question)))
    pairs = [*as_list(row.get("history", []), "history"), [asked, row[answer]]]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Refused("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any, number: int) -> tuple[Message, bool]:
    """A turn as a template takes it, and whether it may be learnt."""
    if type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str:  # Most turns, and the quickest.
        role = turn.get("role")
        if role in ("user", "assistant", "system"):
            return {"role": role, "content": turn["content"]}, True
    if not isinstance(turn, dict):
        raise Refused(f"turn {number} is {short(turn)}, not an object with a role and content")
    message = {key: value for key, value in turn.items() if value is not None}
    named, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    if (role := _ROLES.get(str(named).strip().lower())) is None:
        problem = "no role" if named is None else f"the unknown role {short(named)}"
        raise Refused(f"turn {number} has {problem}. Valid: {', '.join(_ROLES)}")
    if (weight := message.pop("weight", 1)) not in (0, 1):
        raise Refused(f"turn {number} has the weight {short(weight)}. Valid: 0, 1")
    if named == "function_call":  # ShareGPT keeps the calls as JSON in the turn's text.
        calls = parsed(content)
        calls, content = calls if isinstance(calls, list) else [calls], ""
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := as_list(message.pop("tool_calls", []), f"tool_calls in turn {number}"):
        if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
            raise Refused(f"turn {number} has a tool call that is not an object")
        message["tool_calls"] = calls
    if is_parts(content):
        content = [_part(part, number) for part in content]
    elif content is None and not calls and "function_call" not in message:
        raise Refused(f"turn {number} has no content")
    elif content is not None and not (role in ("tool", "ipython") and isinstance(content, dict | list)):
        content = _text(content, f"content in turn {number}")
    return {"role": role, "content": content, **message}, bool(weight)


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _part(part: dict[str, Any], number: int) -> dict[str, Any]:
    """A part of a turn's content, with its text under `text`."""
    for key in _PART_TEXTS:
        if isinstance(part.get(key), str):
            return part | {"text": part[key]}
    raise Refused(f"turn {number} has a part of type {short(part['type'])} with no text, and only text is read")


def _text(value: Any, what: str) -> str:
    if type(value) in (int, float) and value == value:  # An answer such as 42 may be saved as a number.
        return str(value)
    if isinstance(value, float) and what in ("system", "input", "context"):  # Data frames write NaN for an empty cell.
        return ""
    if not isinstance(value, str):
        raise Refused(f"its {what} is {short(value)}, not text")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which tables and some data sets hold as text."""
    if not isinstance(found := parsed(value or "[]") if isinstance(value, str) else value, list):
        raise Refused(f"its {what} is {short(value)}, not a list")
    return found


def parsed(value: Any) -> Any:
    """The value that a text spells in JSON, or in Python as pandas writes it. Else the text."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value
