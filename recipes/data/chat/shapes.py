"""A short cut for plain conversations, whose turns are only a role and a text.

All those with the same roles are rendered alike, so the sequences are worked out once, with marks for the texts. A row
takes them if its own rendering is exactly that of the marks with its texts put in, and if no text has a word that the
template looks for. That one rendering proves that all of its texts are there.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Sequence

from gacc.recipes.data.chat import reasoning
from gacc.recipes.data.chat.dialogue import ChatFormat, Dialogue
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.sequences import Rendered, Target, TrainOn, sequences_of
from gacc.recipes.data.chat.serving import Request
from gacc.recipes.data.chat.template import MARK

_MOST_TURNS = 64
_MOST_SHAPES = 4096
_MARKS = re.compile(rf"{MARK}(\d\d)")
_MARK_LENGTH = len(MARK) + 2

_Turn = tuple[str, str, str]
"""A role, and the white space before and after its text, which a template may trim."""


class _Blank:
    """A text with marks, to be filled in."""

    def __init__(self, text: str) -> None:
        self._pieces = _MARKS.split(text)
        self.turns = [int(number) for number in self._pieces[1::2]]
        self._starts = [mark.start() for mark in _MARKS.finditer(text)]

    def filled(self, texts: Sequence[str]) -> str:
        pieces = self._pieces.copy()
        pieces[1::2] = [texts[turn] for turn in self.turns]
        return "".join(pieces)

    def moved(self, rendered: Rendered, texts: Sequence[str]) -> Rendered:
        """The sequence that this text is of, with the texts filled in."""
        shifts = [0, *itertools.accumulate(len(texts[turn]) - _MARK_LENGTH for turn in self.turns)]

        def place(old: int) -> int:
            return old + shifts[bisect.bisect_left(self._starts, old)]

        replies = [Target(place(start), place(end), stop) for start, end, stop in rendered.replies]
        return Rendered(self.filled(texts), replies, [(place(start), place(end)) for start, end in rendered.context])


class Shapes:
    def __init__(self, format: ChatFormat, train_on: TrainOn) -> None:
        self._format = format
        self._train_on = train_on
        self._keywords = {reasoning.OPENING, reasoning.CLOSING, *map(str.casefold, format.template.keywords)}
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
            if len(message) > 2 or type(content) is not str or not (text := content.strip()):
                return None
            before, _, after = ("", "", "") if len(text) == len(content) else content.partition(text)
            turns.append((message["role"], before, after))
            texts.append(text)
        joined = "\0".join(texts).casefold()
        if any(keyword in joined for keyword in self._keywords):
            return None
        variables = json.dumps(request.variables, default=str, skipkeys=True) if request.variables else "{}"
        shape = self._shape(tuple(turns), request.unlearnt, request.prompt_turns, variables)
        if shape is None or shape[0].filled(texts) != dialogue.attempt(dialogue.messages):
            return None
        return [blank.moved(rendered, texts) for blank, rendered in shape[1]]

    def _work_out(
        self, turns: tuple[_Turn, ...], unlearnt: frozenset[int], prompt_turns: int, variables: str
    ) -> tuple[_Blank, list[tuple[_Blank, Rendered]]] | None:
        """The whole conversation and its sequences, with marks. None if the short cut does not hold for the shape."""
        messages = [
            {"role": role, "content": f"{before}{MARK}{number:02}{after}"}
            for number, (role, before, after) in enumerate(turns)
        ]
        dialogue = Dialogue(self._format, Request(messages, json.loads(variables), unlearnt, prompt_turns))
        whole = _Blank(dialogue.attempt(dialogue.messages))
        if len(set(whole.turns)) < len(turns):
            return None
        try:
            sequences = sequences_of(dialogue, self._train_on, lambda _: False)
        except Refused:
            return None
        return whole, [(_Blank(rendered.text), rendered) for rendered in sequences]
