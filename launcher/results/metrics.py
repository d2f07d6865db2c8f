"""Reading a `metrics.jsonl` that may be huge, damaged or still growing."""

import codecs
import errno
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json

from gacc.launcher.report.records import Row

_BLOCK = 1 << 18
_LARGEST = 1e300
"""Anything larger counts as not finite, so that sums stay finite."""


def number(value: object) -> float | None:
    """A field as a float, with NaN for null or a value that is not finite. None if it is no number."""
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < _LARGEST else math.nan


class MetricsReader:
    """Yields the rows that can be read, and keeps count of the lines that cannot."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.bad_lines = 0
        self.is_torn = False
        """Whether the last row is cut short, as by a kill."""

    def rows(self, skim: bool = False) -> Iterator[Row]:
        """The rows, in order. With `skim`, most train rows are left out, but never the last."""
        if not os.path.lexists(self._path):
            return
        if not self._path.is_file():  # Opening a pipe would block.
            raise OSError(errno.EINVAL, "Not a file", str(self._path))
        with self._path.open("rb") as file:
            for line in _lines(file, skim):
                row = _parsed(line)
                if row is not None:
                    yield row
                elif line.startswith(b"{") and not line.endswith(b"\n"):
                    self.is_torn = True
                elif line.strip():
                    self.bad_lines += 1


def _lines(file: BinaryIO, skim: bool) -> Iterator[bytes]:
    while block := file.read(_BLOCK):
        block += file.readline(_BLOCK)  # Completes the block's last line.
        block = block.removeprefix(codecs.BOM_UTF8)
        if skim and _is_regular(block):
            yield from _skimmed(block)
        else:
            yield from block.splitlines(keepends=True)


def _parsed(line: bytes) -> Row | None:
    try:
        row = from_json(line)
    except ValueError:
        return None
    is_row = isinstance(row, dict) and isinstance(row.get("kind"), str) and _is_step(row.get("step"))
    return row if is_row else None


def _is_step(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 2**63


def _is_regular(block: bytes) -> bool:
    """Whether every line begins and ends as gacc writes it."""
    joints = block.count(b'}\n{"kind": "')
    return block.startswith(b'{"kind": "') and block.endswith(b"}\n") and joints == block.count(b"\n") - 1


def _skimmed(block: bytes) -> Iterator[bytes]:
    """The last train line and the eval lines of a regular block. Searching is many times faster than parsing."""
    start = block.rfind(b'{"kind": "train"')
    if start >= 0:
        yield block[start : block.index(b"\n", start) + 1]
    start = block.find(b'{"kind": "eval"')
    while start >= 0:
        end = block.index(b"\n", start) + 1
        yield block[start:end]
        start = block.find(b'{"kind": "eval"', end)
