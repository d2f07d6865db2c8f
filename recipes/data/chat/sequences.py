"""A conversation as the fewest texts in which each trained reply follows the prompt that a server renders for it.

A reply shares the next one's text if that one's prompt starts with its own prompt and the reply. Where the template
rewrites a reply or its context once the conversation goes on, the reply ends a text, and the next starts another.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gacc.recipes.data.chat import context, coverage, prompts, replies
from gacc.recipes.data.chat.context import Span
from gacc.recipes.data.chat.dialogue import Dialogue
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.stops import Reply
from gacc.recipes.data.formats.rows import MAX_ROW_CHARACTERS

TrainOn = Literal["assistant", "last", "all"]


class Target(NamedTuple):
    """A reply's place in a text, and the id that the model is to write after it, whatever the text goes on with."""

    start: int
    end: int
    stop: int
    cuts: Sequence[int] = ()
    """Places in the reply, from its start, that no token may span: see `Reply`."""


class Rendered(NamedTuple):
    text: str
    replies: Sequence[Target]
    context: Sequence[Span] = ()
    """What else is learnt, under `data.train_on=all`."""


class _Open(NamedTuple):
    """The last reply so far, which the next prompt may or may not go on from."""

    turn: int
    prompt: str
    reply: Reply


def _target(last: _Open, end: int) -> Target:
    """The reply's place in a text in which it ends at `end`. That text may lack the reply's first characters."""
    start = len(last.prompt)
    skipped = len(last.reply.text) - (end - start)
    return Target(start, end, last.reply.stop, [cut - skipped for cut in last.reply.cuts])


def sequences_of(dialogue: Dialogue, train_on: TrainOn, is_too_long: Callable[[str], bool]) -> list[Rendered]:
    """It stops after the first reply whose prompt `is_too_long`, since the rest would be cut."""
    trained = _trained_turns(dialogue, train_on)
    builder = _Builder(dialogue, learns_context=train_on == "all")
    count = len(dialogue.turns)
    for rendering in prompts.renderings(dialogue, trained):
        builder.add_prompt(rendering.turn, rendering.prompt)
        builder.add_reply(rendering.turn, rendering.prompt, replies.reply_of(dialogue, rendering))
        if is_too_long(rendering.prompt) and not _shrinks(dialogue, rendering, trained):
            count = rendering.turn + 1
            break
    if builder.turns < count:  # Turns follow the last trained reply.
        builder.add_prompt(count, dialogue.prompt(count))
    coverage.require_placeholders(dialogue, trained, count)
    return builder.finish()


def _shrinks(dialogue: Dialogue, rendering: prompts.Rendering, trained: Sequence[int]) -> bool:
    """Whether the prompt after the next question is shorter, as it is if the template then drops long reasoning."""
    later = range(rendering.turn, len(dialogue.turns))
    question = next((turn for turn in later if dialogue.turns[turn]["role"] == "user"), len(dialogue.turns))
    reply = next((turn for turn in trained if turn > question), None)
    return reply is not None and len(dialogue.prompt(reply)) < len(rendering.prompt)


def _trained_turns(dialogue: Dialogue, train_on: TrainOn) -> list[int]:
    request = dialogue.request
    roles = [message["role"] for message in dialogue.turns]
    turns = [turn for turn, role in enumerate(roles) if role == "assistant"]
    if not turns and train_on != "all":
        raise Refused("there is nothing to learn, since it has no assistant turn")
    if train_on == "last":
        turns = turns[-1:]
    first = 0 if train_on == "all" else request.prompt_turns
    turns = [turn for turn in turns if turn >= first and turn not in request.unlearnt]
    # A greeting before the first question is only context, if the template has no prompt for it.
    question = roles.index("user") if "user" in roles else 0
    turns = [turn for turn in turns if turn > question or dialogue.attempt(dialogue.messages[:turn], as_prompt=True)]
    if not turns and train_on != "all":
        which = "its last assistant turn has" if train_on == "last" else "each of its assistant turns has"
        raise Refused(f"there is nothing to learn, since {which} weight 0 or is part of the prompt")
    return turns


class _Builder:
    def __init__(self, dialogue: Dialogue, learns_context: bool) -> None:
        self._dialogue = dialogue
        self._learns_context = learns_context
        self.turns = 0
        """How many turns it has been given."""
        self._finished: list[Rendered] = []
        self._characters = 0
        self._prompt = ""
        self._targets: list[Target] = []
        self._context: list[Span] = []
        self._open: _Open | None = None

    def add_prompt(self, turn: int, prompt: str) -> None:
        """Takes the turns before `turn`, as its prompt has them."""
        start: int | None = 0
        if self._open is None:
            coverage.require_variables(self._dialogue, prompt)
        else:
            start = self._end_in(prompt, self._open)
            if start is None:
                self._close(self._open)
            else:
                self._targets.append(_target(self._open, start))
        turns = range(self.turns, turn)
        coverage.require_context(self._dialogue, turns, prompt[start:])
        if self._learns_context:
            self._context += context.learnt_spans(self._dialogue, turns, prompt, start)
        self.turns = turn
        self._prompt = prompt
        self._open = None

    def add_reply(self, turn: int, prompt: str, reply: Reply) -> None:
        self._open = _Open(turn, prompt, reply)
        self.turns = turn + 1

    def finish(self) -> list[Rendered]:
        if self._open is not None:
            self._close(self._open)
        elif self._targets or self._context:
            self._keep(self._prompt)
        return self._finished

    def _end_in(self, prompt: str, last: _Open) -> int | None:
        """Where the last reply ends in a later prompt. None unless that holds the reply after its own prompt."""
        if not prompt.startswith(last.prompt):
            return None
        start = len(last.prompt)
        text = last.reply.text
        if not prompt.startswith(text, start):
            # A template may give only the last reply a lead, such as an empty block for reasoning.
            lead = replies.lead_of(self._dialogue, last.turn, text)
            shorter = (text[skipped:] for skipped in range(1, len(lead) + 1))
            text = next((each for each in shorter if prompt.startswith(each, start)), "")
            if not text:
                return None
        end = start + len(text)
        return end if end < len(prompt) else None

    def _close(self, last: _Open) -> None:
        end = len(last.prompt) + len(last.reply.text)
        self._targets.append(_target(last, end))
        if self._learns_context:
            self._context.append((end, end + len(last.reply.tail)))
        self._keep(last.prompt + last.reply.text + last.reply.tail)

    def _keep(self, text: str) -> None:
        self._characters += len(text)
        if self._finished and self._characters > MAX_ROW_CHARACTERS:
            raise Refused(
                f"its replies need sequences of their own, of more than {MAX_ROW_CHARACTERS:,} characters in all",
                "Lower data.seq_len, or set data.train_on=last or data.chat_template=chatml",
            )
        self._finished.append(Rendered(text, self._targets, self._context))
        self._targets = []
        self._context = []
