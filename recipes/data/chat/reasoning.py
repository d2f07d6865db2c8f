"""Reasoning between `<think>` and `</think>`, which a template may open in the prompt or cut from a reply."""

from gacc.recipes.data.chat import texts
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.messages import Message, said
from gacc.recipes.data.chat.refusal import Refused

OPENING, CLOSING = "<think>", "</think>"
_NEAR = 40
"""How much of a prompt's end to look at for a tag."""
_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on."""


def inline(message: Message) -> str:
    """The reasoning that opens a message's content, with its tags and the space after them. Empty if it has none."""
    content = "\n".join(said(message))
    _, closing, answer = content.rpartition(CLOSING)
    return content[: len(content) - len(answer.lstrip())] if closing else ""


def has_reasoning(message: Message) -> bool:
    return "reasoning_content" in message or bool(_thought(inline(message)))


def is_opened(prompt: str) -> bool:
    return prompt[-_NEAR:].rstrip().endswith(OPENING)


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
    if OPENING not in source and CLOSING not in source:
        return reply
    message = dialogue.turns[turn]
    if has_reasoning(message) and prompt[-_NEAR:].rstrip().endswith(CLOSING):
        raise switched_off(dialogue, turn)
    content = "\n".join(said(message))
    if content.lstrip().startswith(OPENING) and CLOSING not in content:
        raise Refused(f"turn {turn + 1} opens its reasoning with {OPENING}, and has no {CLOSING}")
    block = _lost_block(message, reply, source)
    if block:
        reply = block + reply.rpartition(CLOSING)[2].lstrip()
    if not is_opened(prompt):
        return reply
    if reply.lstrip().startswith(OPENING):
        reply = reply.lstrip().removeprefix(OPENING)
        return reply.removeprefix("\n") if prompt.endswith("\n") else reply
    if CLOSING in reply:
        return reply
    return (f"\n{CLOSING}\n\n" if prompt.endswith("\n") else CLOSING) + reply.lstrip("\n")


def _lost_block(message: Message, reply: str, source: str) -> str:
    """The reasoning with its tags, if the template has cut it, or has put it after an empty block of its own."""
    lost = {text.kind for text in texts.missing(texts.texts_of(message), reply, source)}
    if texts.THOUGHT in lost:
        return f"{OPENING}\n{message['reasoning_content'].strip()}\n{CLOSING}\n\n"
    block = inline(message)
    is_doubled = reply.count(CLOSING) > block.count(CLOSING) and "reasoning_content" not in message
    return block if texts.CONTENT in lost or is_doubled else ""


def _thought(block: str) -> str:
    return block.replace(OPENING, "").replace(CLOSING, "").strip()
