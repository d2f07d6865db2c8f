"""The prompt of each reply of a conversation, in time that is linear in its turns.

Rendering each prompt whole would be quadratic. So, past the first replies, what a prompt adds to the one before is read
from a window of a few turns. A block of prompts is taken from windows only if those additions, laid end to end, give
the block's last prompt exactly. Otherwise the block is halved, down to a few prompts that are rendered whole.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gacc.recipes.data.chat.dialogue import Dialogue

_FEW = 8


class Rendering(NamedTuple):
    turn: int
    prompt: str
    through: str
    """The conversation as if it ended with the turn."""


def renderings(dialogue: Dialogue, replies: Sequence[int]) -> Iterator[Rendering]:
    """Blocks double in size, so a caller that stops early has paid for little more than it took."""
    start = 0
    size = _FEW
    while start < len(replies):
        yield from _block(dialogue, replies[start : start + size])
        start += size
        size *= 2


def _block(dialogue: Dialogue, replies: Sequence[int]) -> Iterator[Rendering]:
    if len(replies) <= _FEW:
        yield from (Rendering(turn, dialogue.prompt(turn), dialogue.through(turn)) for turn in replies)
        return
    last = dialogue.prompt(replies[-1])
    found = _from_windows(dialogue, replies, last)
    if found is None:
        yield from _block(dialogue, replies[: len(replies) // 2])
        yield from _block(dialogue, replies[len(replies) // 2 :])
        return
    for turn, (length, reply) in zip(replies, found, strict=False):
        yield Rendering(turn, last[:length], last[:length] + reply)
    yield Rendering(replies[-1], last, dialogue.through(replies[-1]))


def _from_windows(dialogue: Dialogue, replies: Sequence[int], last: str) -> list[tuple[int, str]] | None:
    """For each reply but the last, how much of the `last` prompt is its own, and what its turn adds to that."""
    first = dialogue.prompt(replies[0])
    if not last.startswith(first):
        return None
    messages = dialogue.messages
    head = list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))
    length = len(first)
    found = []
    for turn, following in itertools.pairwise(replies):
        # The reply before takes the place of the first, so the roles follow each other as they do in the whole.
        start = next(index for index in range(turn - 1, -1, -1) if messages[index]["role"] == "assistant")
        prompt = dialogue.attempt(head + messages[start:turn], as_prompt=True)
        through = dialogue.attempt(head + messages[start : turn + 1])
        next_prompt = dialogue.attempt(head + messages[start:following], as_prompt=True)
        added = next_prompt[len(prompt) :]
        if not (prompt and through.startswith(prompt) and next_prompt.startswith(prompt)):
            return None
        if not last.startswith(added, length):
            return None
        found.append((length, through[len(prompt) :]))
        length += len(added)
    return found if length == len(last) else None
