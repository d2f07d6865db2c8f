"""The forms that conversations are saved in, each read as the messages that a chat template takes."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gacc.launcher.errors import InputError
from gacc.recipes.text.formats.rows import Document, Fields, Kind, folded, short

Message = dict[str, Any]

MAX_TURNS = 2000

_FORMS = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"), ("instruction", "output"))
_OPTIONAL = {"instruction": ("input", "history")}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "model", "bot", "function_call"), "assistant"
)
_HELP = (
    'A row needs `messages`, as in {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": '
    '"..."}]}, or `conversations`, or `prompt` with `completion`, or `instruction` with `output`.'
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    unlearnt: frozenset[int] = frozenset()
    """The turns with `weight: 0`."""
    prompt_turns: int = 0
    """How many of the first turns the row calls its prompt. The assistant's among them are only context."""


class Malformed(Exception):
    """What is wrong with a row."""


class ChatFields(Fields):
    """Takes a conversation from each row. `text`, unless it has its default, names the field of its messages."""

    def _forms(self) -> Sequence[tuple[str, ...]]:
        return _FORMS if self.text == "text" else [(folded(self.text),)]

    def marks(self) -> Sequence[str]:
        return [form[0] for form in self._forms()]

    def find(self, names: Sequence[str], where: str) -> list[int]:
        known = [folded(name) for name in names]
        if not (forms := [form for form in self._forms() if set(form) <= set(known)]):
            need = _HELP if self.text == "text" else f"data.text_field={self.text} names none of them."
            raise InputError(f"{where}: there is no conversation in the fields {', '.join(names[:20])[:400]}. {need}")
        wanted = {"system", "tools", *(name for form in forms for name in (*form, *_OPTIONAL.get(form[0], ())))}
        if twice := [name for name in wanted if known.count(name) > 1]:
            raise InputError(f"{where}: {known.count(twice[0])} fields are called {twice[0]!r}. Rename all but one.")
        return [place for place, name in enumerate(known) if name in wanted]

    def document(
        self, values: Sequence[Any], where: str, classes: Sequence[str] = (), *, names: Sequence[str], kind: Kind
    ) -> Document:
        row = {folded(name): value for name, value in zip(names, values, strict=True) if value is not None}
        try:
            forms = [form for form in self._forms() if all(name in row for name in form)]
            if (form := next((form for form in forms if any(row[name] for name in form)), None)) is None:
                raise Malformed("its conversation is null or empty")
            row = _without_nulls(row) if kind == "columns" else row
            return Document((), None, where, record=_read(row, form, kind))
        except Malformed as problem:
            raise InputError(f"{where}: {problem}. Mend or remove the row.") from None


def _read(row: Mapping[str, Any], form: tuple[str, ...], kind: Kind) -> Conversation:
    prompt: list[Any] = []
    if form[0] == "prompt":
        prompt, turns = _side(row["prompt"], "user", kind), _side(row["completion"], "assistant", kind)
    elif form[0] == "instruction":
        turns = _alpaca(row)
    else:
        turns = _list(row[form[0]], form[0])
    if (count := len(prompt) + len(turns)) > MAX_TURNS:
        raise Malformed(f"it has {count:,} turns, and the limit is {MAX_TURNS:,}")
    read = [_message(turn, number) for number, turn in enumerate([*prompt, *turns], start=1)]
    if (system := _text(row.get("system", ""), "system")) and (not read or read[0][0]["role"] != "system"):
        read, prompt = [({"role": "system", "content": system}, True), *read], [system, *prompt]
    unlearnt = frozenset(index for index, (_, is_learnt) in enumerate(read) if not is_learnt)
    return Conversation(
        [message for message, _ in read], _list(row.get("tools", []), "tools") or None, unlearnt, len(prompt)
    )


def _side(value: Any, role: str, kind: Kind) -> list[Any]:
    """A prompt or a completion, which is a text or messages."""
    parsed = _parsed(value) if kind == "cells" and value.startswith("[") else value
    if parsed and isinstance(parsed, list) and all(isinstance(x, dict) and {"role", "from"} & x.keys() for x in parsed):
        return parsed
    return [value if isinstance(value, dict) else {"role": role, "content": value}]


def _alpaca(row: Mapping[str, Any]) -> list[Message]:
    asked = "\n".join(filter(None, (_text(row.get(name, ""), name) for name in ("instruction", "input"))))
    pairs = [*_list(row.get("history", []), "history"), [asked, row["output"]]]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Malformed("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any, number: int) -> tuple[Message, bool]:
    """A turn as a template takes it, and whether it may be learnt."""
    if not isinstance(turn, dict):
        raise Malformed(f"turn {number} is {short(turn)}, not an object with a role and content")
    message = {key: value for key, value in turn.items() if value is not None}
    named, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    if (role := _ROLES.get(str(named).strip().lower())) is None:
        problem = "no role" if named is None else f"the unknown role {short(named)}"
        raise Malformed(f"turn {number} has {problem}. Valid: {', '.join(_ROLES)}")
    if (weight := message.pop("weight", 1)) not in (0, 1):
        raise Malformed(f"turn {number} has the weight {short(weight)}. Valid: 0, 1")
    if named == "function_call":  # ShareGPT keeps the calls as JSON in the turn's text.
        calls = _parsed(content)
        calls, content = calls if isinstance(calls, list) else [calls], ""
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := _list(message.pop("tool_calls", []), f"tool_calls in turn {number}"):
        if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
            raise Malformed(f"turn {number} has a tool call that is not an object")
        message["tool_calls"] = calls
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if other := next((part for part in content if not isinstance(part.get("text"), str)), None):
            raise Malformed(
                f"turn {number} has a part of type {short(other['type'])} with no text, and only text is read"
            )
    elif content is None and not calls:
        raise Malformed(f"turn {number} has no content")
    elif content is not None and not (role in ("tool", "ipython") and isinstance(content, dict | list)):
        content = _text(content, f"content in turn {number}")
    return {"role": role, "content": content, **message}, bool(weight)


def _text(value: Any, what: str) -> str:
    if type(value) in (int, float) and value == value:  # An answer such as 42 may be saved as a number.
        return str(value)
    if isinstance(value, float) and what in ("system", "input"):  # Data frames write NaN for an empty cell.
        return ""
    if not isinstance(value, str):
        raise Malformed(f"its {what} is {short(value)}, not text")
    return value


def _list(value: Any, what: str) -> list[Any]:
    """A list, which tables and some data sets hold as text."""
    if not isinstance(found := _parsed(value or "[]") if isinstance(value, str) else value, list):
        raise Malformed(f"its {what} is {short(value)}, not a list")
    return found


def _parsed(value: Any) -> Any:
    """The value that a text spells in JSON, or in Python as pandas writes it. Else the text."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
