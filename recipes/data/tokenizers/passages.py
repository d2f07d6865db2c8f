"""Cuts a document into passages that tokenise to the same ids as the whole, so memory is bounded."""

import re
from collections.abc import Iterable, Iterator

# A passage's length, in characters.
SHORTEST = 1 << 12
USUAL = 1 << 14
LONGEST = 1 << 18

_SINGLE_SPACE = re.compile(r" (?<=\S )(?=\S)")
_WORD_OR_LINE_END = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\S)")


def passages(parts: Iterable[str]) -> Iterator[str]:
    """Cuts the text of `parts` into passages. The cuts depend only on the text, not on how `parts` divides it."""
    text = ""
    start = 0
    for part in parts:
        text = text[start:] + part
        start = 0
        while len(text) - start > LONGEST:
            end = _cut(text, start)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _cut(text, start)
        yield text[start:end]
        start = end


def _cut(text: str, start: int) -> int:
    """Where the passage that begins at `start` ends: at a place that no token spans, if there is one."""
    if len(text) - start <= SHORTEST:
        return len(text)
    boundary = _SINGLE_SPACE.search(text, start + SHORTEST, start + USUAL)
    if boundary is None:
        boundary = _WORD_OR_LINE_END.search(text, start + SHORTEST, start + LONGEST)
    if boundary is None:
        return min(start + LONGEST, len(text))
    return boundary.start()
