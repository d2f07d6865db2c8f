"""Reasoning between `<think>` and `</think>`, which a template may open in the prompt or cut from a reply."""

from gacc.recipes.data.chat import texts
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.messages import THINK_CLOSING, THINK_OPENING, Message, content_text, inline_reasoning
from gacc.recipes.data.chat.refusal import Refused

_NEAR = 40
"""How much of a prompt's end to look at for a tag."""
_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on."""


def has_reasoning(message: Message) -> bool:
    return "reasoning_content" in message or bool(_thought(inline_reasoning(message)))


def is_opened(prompt: str) -> bool:
    return prompt[-_NEAR:].rstrip().endswith(THINK_OPENING)


def switched_off(dialogue: Dialogue, turn: int) -> Refused:
    """The refusal of a reply with reasoning, whose prompt has closed the place for it."""
    names = [name for name in _SWITCHES if name in dialogue.template.variables]
    if not names:
        switch = "Use"
    elif names[0] in dialogue.request.variables:
        switch = f"Set {names[0]} to true in the row's chat_template_kwargs, or use"
    else:
        switch = f"Set data.template_args.{names[0]}=true, as the server must too, or use"
    return Refused(
        f"turn {turn + 1} has reasoning, and the prompt that {dialogue.template.name} writes turns reasoning off",
        f"{switch} another template, such as data.chat_template=chatml",
    )


def completed(dialogue: Dialogue, turn: int, prompt: str, reply: str) -> str:
    """A rendered reply with its reasoning once, in one block, which the prompt may have opened."""
    source = dialogue.template.source
    if THINK_OPENING not in source and THINK_CLOSING not in source:
        return reply
    message = dialogue.turns[turn]
    if has_reasoning(message) and prompt[-_NEAR:].rstrip().endswith(THINK_CLOSING):
        raise switched_off(dialogue, turn)
    content = content_text(message)
    if content.lstrip().startswith(THINK_OPENING) and THINK_CLOSING not in content:
        raise Refused(f"turn {turn + 1} opens its reasoning with {THINK_OPENING}, and has no {THINK_CLOSING}")
    block = _lost_block(message, reply, source)
    if block:
        reply = block + reply.rpartition(THINK_CLOSING)[2].lstrip()
    return _after_opening(prompt, reply) if is_opened(prompt) else reply


def _after_opening(prompt: str, reply: str) -> str:
    """A reply to a prompt that has opened the block: it must not open it again, and must close it."""
    if reply.lstrip().startswith(THINK_OPENING):
        reply = reply.lstrip().removeprefix(THINK_OPENING)
        return reply.removeprefix("\n") if prompt.endswith("\n") else reply
    if THINK_CLOSING in reply:
        return reply
    closing = f"\n{THINK_CLOSING}\n\n" if prompt.endswith("\n") else THINK_CLOSING
    return closing + reply.lstrip("\n")


def _lost_block(message: Message, reply: str, source: str) -> str:
    """The reasoning with its tags, if the template has cut it, or has put it after an empty block of its own."""
    lost = {text.kind for text in texts.missing(texts.texts_of(message), reply, source)}
    if texts.THOUGHT in lost:
        return f"{THINK_OPENING}\n{message['reasoning_content'].strip()}\n{THINK_CLOSING}\n\n"
    block = inline_reasoning(message)
    is_doubled = reply.count(THINK_CLOSING) > block.count(THINK_CLOSING) and "reasoning_content" not in message
    return block if texts.CONTENT in lost or is_doubled else ""


def _thought(block: str) -> str:
    return block.replace(THINK_OPENING, "").replace(THINK_CLOSING, "").strip()
