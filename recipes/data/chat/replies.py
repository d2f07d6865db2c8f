"""What the model has to write after a prompt: a turn as the template renders it when the conversation ends there."""

import re

from gacc.recipes.data.chat import coverage, reasoning, texts
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.prompts import Rendering
from gacc.recipes.data.chat.refusal import OTHER_TEMPLATE, Refused
from gacc.recipes.data.chat.serving import REASONING
from gacc.recipes.data.chat.stops import Reply

_TAG = r"<[^<>\s]{1,40}>"
_LONGEST_HEADER = 400


def reply_of(dialogue: Dialogue, rendering: Rendering) -> Reply:
    turn, prompt, through = rendering
    message = dialogue.turns[turn]
    text = through[len(prompt) :] if through.startswith(prompt) else _after_other_prompt(dialogue, rendering)
    text = reasoning.completed(dialogue, turn, prompt, text)
    own_texts = [each.value for each in texts.texts_of(message)]
    reply = dialogue.format.stops.ended(text, own_texts, "tool_calls" in message)
    coverage.require_reply(dialogue, turn, reply.text)
    return reply


def lead_of(dialogue: Dialogue, turn: int, text: str) -> str:
    """What the template writes in a rendered reply before the first of the turn's own texts."""
    places = [text.find(each.value) for each in texts.texts_of(dialogue.turns[turn])]
    first = min(places, default=0)
    return text[: max(first, 0)]


def _after_other_prompt(dialogue: Dialogue, rendering: Rendering) -> str:
    """The reply, where the prompt is not how the conversation starts once it holds the reply.

    What the two have in common is skipped, and the rest of the conversation is the reply:

        the prompt ends with         the conversation ends with     the reply is
        [INST] SYSTEM q[/INST]       [INST] q[/INST] a              ` a`
        <|assistant|><think>         <|assistant|></think>a         `</think>a`
        <|assistant|><think></think> <|assistant|>a                 `a`, unless it has reasoning
        q/nothink<|assistant|>       q<|assistant|>a                `a`
    """
    turn, prompt, _ = rendering
    message = dialogue.turns[turn]
    has_reasoning = reasoning.has_reasoning(message)
    if not has_reasoning:
        with_reasoning = dialogue.replacing(turn, message | dict.fromkeys(REASONING, dialogue.placeholder))
        through = dialogue.attempt(with_reasoning[: turn + 1])
        if through.startswith(prompt + dialogue.placeholder):  # The prompt opens the block, which stays empty.
            return through[len(prompt + dialogue.placeholder) :]
    tags = re.compile(f"{dialogue.format.stops.added.pattern}|{_TAG}")
    prompt_end, through_end = _after_context(dialogue, rendering)
    prompt_only, text = _past_shared(prompt_end, through_end, tags)
    lead = lead_of(dialogue, turn, text)
    for tag in reversed(list(tags.finditer(prompt_only))):  # They may differ before a header that both write.
        if tag[0] in lead:
            prompt_only, text = _past_shared(prompt_only[tag.end() :], text.partition(tag[0])[2], tags)
            break
    if not prompt_only.strip() or reasoning.is_opened(prompt):
        return text
    if has_reasoning:
        raise reasoning.switched_off(dialogue, turn)
    has_other_header = "tool_calls" not in message and tags.sub("", lead_of(dialogue, turn, text)).strip()
    if has_other_header or len(prompt_only) > _LONGEST_HEADER:
        problem = f"{dialogue.template.name} writes turn {turn + 1} so that it does not follow its own prompt"
        raise Refused(problem, OTHER_TEMPLATE)
    return text


def _after_context(dialogue: Dialogue, rendering: Rendering) -> tuple[str, str]:
    """The prompt and the conversation through the reply, each from the end of the turn before, if that shows."""
    turn, prompt, through = rendering
    if turn:
        messages = dialogue.replacing(turn - 1, dialogue.turns[turn - 1] | {"content": dialogue.placeholder})
        _, in_prompt, prompt_end = dialogue.attempt(messages[:turn], as_prompt=True).rpartition(dialogue.placeholder)
        _, in_through, through_end = dialogue.attempt(messages[: turn + 1]).partition(dialogue.placeholder)
        if in_prompt and in_through and prompt.endswith(prompt_end) and through.endswith(through_end):
            return prompt_end, through_end
    return prompt, through


def _past_shared(one: str, other: str, tags: re.Pattern[str]) -> tuple[str, str]:
    """Two texts without the start that they share, which ends before any token or tag that they share a part of."""
    length = texts.shared_length(one, other)
    for text in one, other:
        for tag in tags.finditer(text, max(length - _LONGEST_HEADER, 0), length + _LONGEST_HEADER):
            if tag.start() < length < tag.end():
                length = tag.start()
    return one[length:], other[length:]
