"""Rows of text as aligned columns."""

import io
import itertools
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gacc.launcher.io import footer
from gacc.launcher.io.folding import fold
from gacc.launcher.io.text import printable

_GAP = 2
_INDENT = 4
_LEAST_VALUE_WIDTH = 20


def columns(rows: Iterable[Sequence[str]], indent: int = 0, numeric: bool = False) -> str:
    """Aligns the rows as plain text, with no wrapping. With `numeric`, all columns but the first align right."""
    grid = Table.grid(padding=(0, 3 if numeric else _GAP))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    if numeric:
        for column in grid.columns[1:]:
            column.justify = "right"
    out = io.StringIO()
    Console(file=out, width=1 << 20, height=1, color_system=None, force_jupyter=False).print(grid)
    text = "\n".join(line.rstrip() for line in out.getvalue().splitlines())
    return textwrap.indent(text, " " * indent)


def labelled(lines: Mapping[str, str], width: int, indent: int = 0) -> str:
    """Each label beside its text, which is folded to fit `width` if that leaves it any room."""
    room = width - indent - max((cell_len(printable(label)) for label in lines), default=0) - _GAP
    if room >= _LEAST_VALUE_WIDTH:
        lines = {label: "\n".join(fold(printable(str(value)), room)) for label, value in lines.items()}
    return columns(lines.items(), indent)


def table(rows: Sequence[Sequence[str]]) -> str:
    """`columns` for standard output. The columns that a terminal has no room for go under their row, indented."""
    room = footer.room(sys.stdout)
    widths = [max(cell_len(printable(str(cell))) for cell in column) for column in zip(*rows, strict=True)]
    starts = [0]
    used = -_GAP
    for index, width in enumerate(widths):
        if index and used + _GAP + width > room:
            starts.append(index)
            used = _INDENT - _GAP
        used += _GAP + width
    if len(starts) == 1:
        return columns(rows)
    parts = []
    for start, end in itertools.pairwise([*starts, len(widths)]):
        parts.append(columns([row[start:end] for row in rows], indent=_INDENT if start else 0).split("\n"))
    return "\n".join(line for lines in itertools.zip_longest(*parts) for line in lines if line)
