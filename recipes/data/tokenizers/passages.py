"""Cuts a document into passages that tokenise to the same ids as the whole, so memory is bounded."""

import re
from collections.abc import Iterable, Iterator

SHORTEST, USUAL, LONGEST = 1 << 12, 1 << 14, 1 << 18

_BEFORE_SPACE = re.compile(r" (?<=\S )(?=\S)")
_OR_AFTER_LINE = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\S)")


def passages(parts: Iterable[str]) -> Iterator[str]:
    """Cuts the text of `parts` into passages. The cuts depend only on the text, not on how `parts` divides it."""
    text, start = "", 0
    for part in parts:
        text, start = text[start:] + part, 0
        while len(text) - start > LONGEST:
            end = _cut(text, start)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _cut(text, start)
        yield text[start:end]
        start = end


def _cut(text: str, start: int) -> int:
    if len(text) - start <= SHORTEST:
        return len(text)
    seam = _BEFORE_SPACE.search(text, start + SHORTEST, start + USUAL)
    seam = seam or _OR_AFTER_LINE.search(text, start + SHORTEST, start + LONGEST)
    return seam.start() if seam else min(start + LONGEST, len(text))
