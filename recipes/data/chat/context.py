"""Under `data.train_on=all`, which parts of a prompt are learnt."""

from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.texts import shared_length
from gacc.recipes.data.chat.values import is_bookkeeping

Span = tuple[int, int]
"""A start and an end, in characters."""


def learnt_spans(dialogue: Dialogue, turns: range, prompt: str, start: int | None) -> list[Span]:
    """The spans of a prompt to learn: all from `start` on, except any of `turns` that is marked as not to be learnt.

    `turns` are the prompt's last turns. With no `start`, what comes before them was learnt in another sequence.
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
    """Where a turn lies in the prompt of the turn `stop`: from after its header through its end token.

    That is where the prompt differs from one in which the turn is only a placeholder.
    """
    message = {key: value for key, value in dialogue.turns[turn].items() if is_bookkeeping(key)}
    messages = dialogue.replacing(turn, message | {"content": dialogue.placeholder})
    rendering = dialogue.render(messages[:stop], as_prompt=stop < len(messages))
    before, placeholder, after = rendering.partition(dialogue.placeholder)
    if not placeholder:
        return len(prompt), len(prompt)
    end = len(prompt) - shared_length(after[::-1], prompt[::-1])
    token = dialogue.format.stops.pattern.search(prompt, end)
    if token and not prompt[end : token.start()].strip():
        end = token.end()
    return shared_length(before, prompt), end
