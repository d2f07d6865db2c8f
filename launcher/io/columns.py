"""Rows of text as aligned columns."""

import io
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gacc.launcher.io.text import printable


def columns(rows: Iterable[Sequence[str]], indent: int = 0, numeric: bool = False) -> str:
    """Aligns the rows as plain text, with no wrapping. With `numeric`, all columns but the first align right."""
    grid = Table.grid(padding=(0, 3 if numeric else 2))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    if numeric:
        for column in grid.columns[1:]:
            column.justify = "right"
    out = io.StringIO()
    Console(file=out, width=1 << 20, height=1, color_system=None, force_jupyter=False).print(grid)
    text = "\n".join(line.rstrip() for line in out.getvalue().splitlines())
    return textwrap.indent(text, " " * indent)
