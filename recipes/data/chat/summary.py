"""The opening summary's lines on conversations."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gacc.recipes.data.chat.tokens import Chat

Decode = Callable[[list[int]], str]

_SHOWN = 160
"""The most characters at each end of one stretch, trained or not, in the example."""
_OVERLONG = {"cut": "cut", "dropped": "dropped", "emptied": "dropped, with nothing to learn before the cut"}


def overlong(facts: Mapping[str, Any], seq_len: int) -> str:
    fates = []
    for fate, (count, where) in facts["noted"].items():
        if fate in _OVERLONG:
            fates.append(f"{count:,} {_OVERLONG[fate]} (first: {where})")
    return f"above {seq_len:,} tokens: {'; '.join(fates) or '0 cut, 0 dropped'}"


def noted(facts: Mapping[str, Any]) -> dict[str, str]:
    """The lines on the rows that were left out, and on those that became several sequences."""
    lines = {}
    if "marked" in facts["noted"]:
        count, where = facts["noted"]["marked"]
        lines["not learnt"] = f"{_conversations_are(count)} marked as not to be learnt (first: {where})"
    equal = [(fate, *facts["noted"][fate]) for fate in ("equal", "equal once cut") if fate in facts["noted"]]
    if equal:
        counts = [f"{count:,} whose replies are {fate} (first: {where})" for fate, count, where in equal]
        lines["pairs left out"] = "; ".join(counts)
    if "split" in facts["noted"]:
        count, where = facts["noted"]["split"]
        sequences = facts["sequences"] - facts["documents"] + count
        why = "so that each reply has its own prompt and reasoning"
        lines["sequences"] = f"{_conversations_are(count)} {sequences:,} sequences, {why} (first: {where})"
    return lines


def _conversations_are(count: int) -> str:
    return "1 conversation is" if count == 1 else f"{count:,} conversations are"


def example(chats: Sequence[Chat], decode: Decode) -> str:
    """One line for each stretch of tokens. Line breaks are spelt out, so that it shows which are trained."""
    lines: list[str] = []
    for number, chat in enumerate(chats, start=1):
        if lines:
            lines.append(f"(sequence {number})")
        lines += _stretches(chat, decode)
    if len(lines) > 9:
        lines = [*lines[:6], "...", *lines[-3:]]
    return "\n".join(lines)


def _stretches(chat: Chat, decode: Decode) -> list[str]:
    ids = chat.ids.tolist()
    labels = ids if chat.labels is None else chat.labels.tolist()
    tokens = []
    for id, label, is_trained in zip(ids, labels, chat.trained, strict=True):
        tokens.append((label, is_trained))
        if label != id:  # The stop token is predicted, and the model then reads the other.
            tokens.append((id, False))
    lines = []
    for is_trained, stretch in itertools.groupby(tokens, lambda token: token[1]):
        text = decode([id for id, _ in stretch]).replace("\n", "\\n")
        if len(text) > 2 * _SHOWN:
            text = f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
        lines.append(f"[[{text}]]" if is_trained else text)
    return lines
