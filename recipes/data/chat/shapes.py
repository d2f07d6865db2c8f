"""A short cut for plain conversations, whose turns are only a role and a text.

All those with the same roles are rendered alike, so the sequences are worked out once, with placeholders for the
texts. A row takes them if its own rendering is exactly that of the placeholders with its texts put in, and if no text
has a stop token or a word that the template looks for. That one rendering proves that all of its texts are there.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from gacc.recipes.data.chat.dialogue import ChatFormat, Dialogue
from gacc.recipes.data.chat.messages import THINK_CLOSING, THINK_OPENING
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.sequences import Rendered, Target, TrainOn, sequences_of
from gacc.recipes.data.chat.serving import Request
from gacc.recipes.data.chat.template import PLACEHOLDER

_MOST_TURNS = 64
_MOST_SHAPES = 4096
_PLACEHOLDERS = re.compile(rf"{PLACEHOLDER}(\d\d)")
_PLACEHOLDER_LENGTH = len(PLACEHOLDER) + 2

_Turn = tuple[str, str, str]
"""A role, and the white space before and after its text, which a template may trim."""


class _Skeleton:
    """A text with placeholders, to be filled in."""

    def __init__(self, text: str) -> None:
        self._pieces = _PLACEHOLDERS.split(text)
        self.turns = [int(number) for number in self._pieces[1::2]]
        self._starts = [placeholder.start() for placeholder in _PLACEHOLDERS.finditer(text)]

    def filled(self, texts: Sequence[str]) -> str:
        pieces = self._pieces.copy()
        pieces[1::2] = [texts[turn] for turn in self.turns]
        return "".join(pieces)

    def moved(self, rendered: Rendered, texts: Sequence[str]) -> Rendered:
        """`rendered`, whose text this skeleton is, with the texts filled in and its spans moved to match."""
        shifts = [0, *itertools.accumulate(len(texts[turn]) - _PLACEHOLDER_LENGTH for turn in self.turns)]

        def place(old: int) -> int:
            return old + shifts[bisect.bisect_left(self._starts, old)]

        replies = [Target(place(start), place(end), stop) for start, end, stop, _ in rendered.replies]
        context = [(place(start), place(end)) for start, end in rendered.context]
        return Rendered(self.filled(texts), replies, context)


class _Shape(NamedTuple):
    """A conversation and its sequences, with placeholders for the texts."""

    whole: _Skeleton
    sequences: list[tuple[_Skeleton, Rendered]]


class Shapes:
    def __init__(self, format: ChatFormat, train_on: TrainOn) -> None:
        self._format = format
        self._train_on = train_on
        self._keywords = {THINK_OPENING, THINK_CLOSING, *map(str.casefold, format.template.keywords)}
        self._shape = functools.lru_cache(_MOST_SHAPES)(self._work_out)

    def sequences_of(self, dialogue: Dialogue) -> list[Rendered] | None:
        """None if the conversation is not plain."""
        request = dialogue.request
        if len(dialogue.turns) > _MOST_TURNS or "tools" in request.variables or "documents" in request.variables:
            return None
        turns = []
        texts = []
        for message in dialogue.turns:
            content = message["content"]
            if len(message) > 2 or type(content) is not str:
                return None
            text = content.strip()
            if not text:
                return None
            before = after = ""
            if len(text) < len(content):
                before, _, after = content.partition(text)
            turns.append((message["role"], before, after))
            texts.append(text)
        joined = "\0".join(texts)
        caseless = joined.casefold()
        if any(keyword in caseless for keyword in self._keywords) or self._format.stops.pattern.search(joined):
            return None
        variables = json.dumps(request.variables, default=str, skipkeys=True) if request.variables else "{}"
        shape = self._shape(tuple(turns), request.unlearnt, request.prompt_turns, variables)
        if shape is None or shape.whole.filled(texts) != dialogue.attempt(dialogue.messages):
            return None
        return [skeleton.moved(rendered, texts) for skeleton, rendered in shape.sequences]

    def _work_out(
        self, turns: tuple[_Turn, ...], unlearnt: frozenset[int], prompt_turns: int, variables: str
    ) -> _Shape | None:
        """None if the short cut does not hold for these roles."""
        messages = [
            {"role": role, "content": f"{before}{PLACEHOLDER}{number:02}{after}"}
            for number, (role, before, after) in enumerate(turns)
        ]
        dialogue = Dialogue(self._format, Request(messages, json.loads(variables), unlearnt, prompt_turns))
        whole = _Skeleton(dialogue.attempt(dialogue.messages))
        if len(set(whole.turns)) < len(turns):
            return None
        try:
            sequences = sequences_of(dialogue, self._train_on, lambda _: False)
        except Refused:
            return None
        return _Shape(whole, [(_Skeleton(rendered.text), rendered) for rendered in sequences])
