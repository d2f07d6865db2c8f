"""Folding a line to a terminal's width, so that no number is split or parted from its name."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

_BREAKS = (
    re.compile(r"  +"),
    re.compile(r"(?<=[,;:.]) "),
    re.compile(r"(?<![\d%]) (?![-+(]?\d)"),
    re.compile(" "),
)
"""Where a line may break, from the best to the worst: between figures, clauses, words beside no number, any words."""


def fold(text: str, width: int) -> list[str]:
    """The lines of `text`. A word that is longer than `width`, such as a path, stays whole."""
    lines = []
    for paragraph in text.split("\n"):
        line = ""
        for piece in _pieces(paragraph, width, _BREAKS):
            if line.strip() and cell_len((line + piece).rstrip()) > width:
                lines.append(line.rstrip())
                line = ""
            line += piece
        lines.append(line.rstrip())
    return lines


def _pieces(text: str, width: int, breaks: Sequence[re.Pattern[str]]) -> list[str]:
    """Cuts `text` at the best breaks that make its pieces fit. Each keeps the spaces after it."""
    if not breaks or cell_len(text.rstrip()) <= width:
        return [text]
    ends = [match.end() for match in breaks[0].finditer(text)]
    pieces = []
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        pieces += _pieces(text[start:end], width, breaks[1:])
    return pieces
