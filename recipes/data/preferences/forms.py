"""The forms that preferences are saved in, each read as conversations whose prompt is only context."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from gacc.launcher.errors import InputError
from gacc.recipes.data.chat import exclusions, forms
from gacc.recipes.data.chat.forms import ChatFields, Conversation
from gacc.recipes.data.chat.refusal import Refused, ignoring
from gacc.recipes.data.chat.values import as_list, parsed, strings
from gacc.recipes.data.formats.rows import Storage, folded, short
from gacc.recipes.settings import Data

_SIDES = ("chosen", "rejected")
_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = (*_TURNS, "prompt", "instruction", "question", "input")
"""The fields that may hold a pair's prompt. The first that a row has is taken."""
_ANSWERS = ("completion", "output", "response")
_LABELS = ("label", "kto_tag")


class Verdict(NamedTuple):
    conversation: Conversation
    is_desirable: bool


class PairFields(ChatFields):
    """Takes two conversations from each row, the chosen one first. `text` may name the field of their prompt."""

    example = "pairs of replies, as in data.path=pairs.jsonl"

    def _prompt_fields(self) -> Sequence[str]:
        return _PROMPTS if self.text == "text" else (folded(self.text),)

    def main_names(self) -> Sequence[str]:
        return _SIDES

    def find(self, names: Sequence[str], where: str) -> list[int]:
        known = self._known(names)
        if not all(name in known for name in _SIDES):
            way_out = "For plain conversations, use +recipe=sft, and for replies with a label, +recipe=kto."
            raise InputError(
                f"{where}: there is no pair of replies in the fields {forms.listed(names)}. A row needs `chosen` and "
                f'`rejected`, as in {{"prompt": "...", "chosen": "...", "rejected": "..."}}. {way_out}'
            )
        if self.text != "text" and folded(self.text) not in known:
            raise InputError(f"{where}: data.text_field={self.text} names none of the fields {forms.listed(names)}.")
        return self._places(known, {*_SIDES, *self._prompt_fields()}, where)

    def _record(self, row: Mapping[str, Any], storage: Storage, classes: Sequence[str]) -> list[Conversation]:
        sides = [_reply(row, name, storage) for name in _SIDES]
        field, prompt = self._prompt(row, storage)
        used = {*_SIDES, *_ANSWERS, field}
        are_replies = [self._role(turns[0]) == "assistant" for turns in sides]
        if prompt and all(are_replies):
            return [self._of_turns(row, prompt + turns, len(prompt), used) for turns in sides]
        if prompt and not _is_among(prompt, sides):
            if self._role(prompt[-1]) == "user":
                raise Refused(
                    f"its `{field}` is not the prompt that `chosen` and `rejected` have",
                    f"Mend the row. {ignoring(field)}",
                )
            sides = [prompt + turns for turns in sides]
        elif any(are_replies) and not all(are_replies):  # One repeats the prompt, and the other does not.
            sides = [prompt + turns if is_reply else turns for turns, is_reply in zip(sides, are_replies, strict=True)]
        return _after_common_turns([self._of_turns(row, turns, 0, used) for turns in sides])

    def _role(self, turn: Any) -> str:
        role: str = self._messages([turn])[0]["role"]
        return role

    def _prompt(self, row: Mapping[str, Any], storage: Storage) -> tuple[str, list[Any]]:
        """The field of a row's prompt, and its turns. One that ends in a reply may be a copy of the chosen side."""
        found = []
        for field in self._prompt_fields():
            if row.get(field) in (None, "", []):
                continue
            if field == "instruction":
                turns = forms.alpaca_prompt(row)
            else:
                turns = as_list(row[field], field) if field in _TURNS else forms.side(row[field], "user", storage)
            if turns and self._role(turns[-1]) != "assistant":
                return field, turns
            if turns:
                found.append((field, turns))
        return found[0] if found else ("", [])


def _reply(row: Mapping[str, Any], name: str, storage: Storage) -> list[Any]:
    value = row.get(name)
    if value in (None, []) or (storage == "cells" and value in ("", "[]")):
        raise Refused(f"its `{name}` is null or empty")
    if storage == "cells" and value.startswith("{") and forms.is_turn(parsed(value)):
        return [parsed(value)]
    return forms.side(value, "assistant", storage)


def _is_among(prompt: list[Any], sides: list[list[Any]]) -> bool:
    """Whether the sides repeat all the texts of a prompt."""
    texts = "\0".join(strings(sides))
    return all(text in texts for text in strings(prompt))


def _after_common_turns(pair: list[Conversation]) -> list[Conversation]:
    """Two whole conversations, with the turns that they have in common as their prompt."""
    for name, conversation in zip(_SIDES, pair, strict=True):
        if all(message["role"] != "assistant" for message in conversation.messages):
            raise Refused(f"its `{name}` has no assistant turn")
    chosen, rejected = (conversation.messages for conversation in pair)
    common = 0
    while common < min(len(chosen), len(rejected)) - 1 and chosen[common] == rejected[common]:
        common += 1
    if chosen == rejected:  # They are left out later, with those whose tokens are equal.
        common = max(turn for turn, message in enumerate(chosen) if message["role"] == "assistant")
    if not chosen[common]["role"] == rejected[common]["role"] == "assistant":
        raise Refused(f"`chosen` and `rejected` have different prompts, from turn {common + 1} on")
    if not common:
        raise Refused("it has no prompt", "Give it a `prompt`, or write `chosen` and `rejected` as lists of turns")
    return [conversation._replace(prompt_turns=common) for conversation in pair]


class VerdictFields(ChatFields):
    """Takes a conversation and its label from each row. The reply follows the prompt, or the last question."""

    example = "replies with a label, as in data.path=replies.jsonl"

    @classmethod
    def from_keys(cls, data: Data) -> Self:
        return replace(super().from_keys(data), label=data.label_field)

    def _label_field(self, known: Sequence[str | None]) -> str | None:
        names = _LABELS if self.label == "label" else (folded(str(self.label)),)
        return next((name for name in names if name in known), None)

    def find(self, names: Sequence[str], where: str) -> list[int]:
        """The label comes last, where readers look for the names of its classes."""
        known = self._known(names)
        label = self._label_field(known)
        if label is None and self.partition is None:
            way_out = "use +recipe=dpo" if "rejected" in known else "use +recipe=sft"
            raise InputError(
                f"{where}: there is no `{self.label}` in the fields {forms.listed(names)}. A row needs one that is "
                f"true or false. Set data.label_field, or for rows that have none, {way_out}."
            )
        places = super().find(names, where)
        if label is None:
            return places
        self._places(known, {label}, where)  # It refuses two of that name.
        return [*(place for place in places if known[place] != label), known.index(label)]

    def has_label(self, found: Sequence[Any]) -> bool:
        return self._label_field(self._known(found)) is not None

    def _record(self, row: Mapping[str, Any], storage: Storage, classes: Sequence[str]) -> Verdict:
        field = self._label_field(list(row))
        value = self.partition if field is None else row[field]
        if type(value) is int and value in range(len(classes)):
            value = classes[value]
        is_desirable = exclusions.verdict(value)
        if is_desirable is None:
            shown = "null" if value is None else short(value)
            raise Refused(f"its {field or self.label} is {shown}, which is no truth value. Valid: true, false, 1, 0")
        conversation = super()._record({name: row[name] for name in row if name != field}, storage, classes)
        roles = [message["role"] for message in conversation.messages]
        last_reply = max((turn for turn, role in enumerate(roles) if role == "assistant"), default=0)
        last_question = max((turn for turn in range(last_reply) if roles[turn] == "user"), default=-1)
        if "prompt" not in row or any(name in row for name in _TURNS):
            conversation = conversation._replace(prompt_turns=last_question + 1)
        return Verdict(conversation, is_desirable)
