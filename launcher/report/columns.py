"""Rows of text as aligned columns."""

import sys
from collections.abc import Sequence

from gacc.launcher.report.text import printable


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def say(text: str = "") -> None:
    print(printable(text, sys.stdout.encoding or "utf-8"), flush=True)
