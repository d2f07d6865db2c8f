"""Under `data.train_on=all`, which parts of a prompt are learnt."""

import os

from gacc.recipes.chat import texts
from gacc.recipes.chat.dialogue import Dialogue

Span = tuple[int, int]
"""A start and an end, in characters."""


def learnt_spans(dialogue: Dialogue, turns: range, prompt: str, start: int | None) -> list[Span]:
    """The prompt from `start` on, without those of `turns`, its last turns, that are marked as not to be learnt.

    With no `start` it is from the first of `turns`, since what comes before was learnt in another sequence.
    """
    if start is None:
        start = _span_of(dialogue, turns.start, turns.stop, prompt)[0] if turns else len(prompt)
    spans = []
    for turn in turns:
        if turn in dialogue.request.unlearnt:
            first, end = _span_of(dialogue, turn, turns.stop, prompt)
            if first < end:
                spans.append((start, first))
                start = end
    spans.append((start, len(prompt)))
    return [(first, end) for first, end in spans if first < end]


def _span_of(dialogue: Dialogue, turn: int, stop: int, prompt: str) -> Span:
    """Where a turn lies in the prompt of the turn `stop`: from after its header through its end token."""
    message = dialogue.turns[turn]
    messages = dialogue.replacing(turn, texts.mapped(message, lambda _: dialogue.mark))
    marked = dialogue.render(messages[:stop], prompts=stop < len(messages))
    if dialogue.mark not in marked:
        return len(prompt), len(prompt)
    start = _shared(marked.partition(dialogue.mark)[0], prompt)
    end = len(prompt) - _shared(marked.rpartition(dialogue.mark)[2][::-1], prompt[::-1])
    token = dialogue.format.stops.pattern.search(prompt, end)
    if "tool_calls" in message:  # The template's own text around a call belongs to the turn.
        own_prompt = dialogue.attempt(dialogue.messages[:turn], prompts=True)
        start = min(start, len(own_prompt)) if own_prompt and prompt.startswith(own_prompt) else start
        return start, token.end() if token else end
    return start, token.end() if token and not prompt[end : token.start()].strip() else end


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  (These are no paths.)
