"""Reads CSV and TSV. The header tells the separator, and whatever stands above it is a title."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding, rows
from gacc.recipes.data.formats.rows import Advance, Document, Fields

MAX_TITLE_LINES = 100

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\x1f"  # With one column there is nothing to separate, and commas are text.

Line = tuple[int, str]
"""A line's number and its text."""


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def read(path: Path, fields: Fields, advance: Advance, allows_unnamed_columns: bool = False) -> Iterator[Document]:
    """A value beyond the last named column is an error, as it usually comes from a separator that was not quoted."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * rows.MAX_ROW_CHARACTERS))
    lines = decoding.lines(path, advance, fields.encoding)
    header = _find_header(lines, fields, path)
    if header is None:
        return
    places = fields.find(header.names, f"{path}, line {header.line}")
    names = [header.names[place] for place in places]
    named_columns = max(place for place, name in enumerate(header.names, start=1) if name)
    usable_columns = len(header.names) if allows_unnamed_columns else named_columns
    for number, cells in _Records(lines, header.separator, len(header.names), path):
        cells = [cell.strip(" \t") for cell in cells]
        repeats_header = cells == header.names and named_columns > 1  # As in files that were joined.
        if repeats_header or not any(cells):
            continue
        where = f"{path}, line {number}"
        if len(cells) < named_columns or any(cells[usable_columns:]):
            raise InputError(
                f"{where}: the row has {len(cells)} field(s) and the header has {named_columns}. Mend the row: text "
                f"that holds {header.separator!r} or a line break needs double quotes around it."
            )
        yield fields.document([cells[place] for place in places], where, names=names, storage="cells")


def _find_header(lines: Iterator[Line], fields: Fields, path: Path) -> _Header | None:
    """The first line that names the text field. None for an empty file."""
    passed_over: list[_Header] = []
    filled_lines = ((number, line) for number, line in lines if line.strip())
    for number, line in itertools.islice(filled_lines, MAX_TITLE_LINES):
        readings = [_Header(number, separator, _names(line, separator)) for separator in _SEPARATORS]
        readings.sort(key=lambda reading: -len(reading.names))
        widths_above = [len(above.names) for above in passed_over]
        for reading in readings:
            if fields.has_main_name(reading.names) and not _is_a_row(reading.names, widths_above):
                return reading if len(reading.names) > 1 else reading._replace(separator=_ONE_COLUMN)
        widest = readings[0]
        passed_over.append(widest._replace(names=[name for name in widest.names if name]))
    if not passed_over:
        return None
    likeliest = next((reading for reading in passed_over if len(reading.names) > 1), passed_over[0])
    where = f"{path}, line {likeliest.line}, taken as the header"
    fields.find(likeliest.names, where)  # Raises the error for a missing field, if that is the cause.
    raise InputError(f"{where}: it looks like a row of data. Put the names of the fields on the first line.")


def _is_a_row(cells: list[str], widths_above: list[int]) -> bool:
    """Whether a line is data, not the header: under a header that lacks the text field, a row may hold its name."""
    has_values = any(cell.isdecimal() or len(cell.split()) > 3 for cell in cells)
    return has_values and len(cells) in widths_above


def _names(line: str, separator: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


class _Records:
    """Numbered rows of cells. A row takes more than one line if a quoted cell holds a line break."""

    def __init__(self, lines: Iterator[Line], separator: str, width: int, path: Path) -> None:
        self._lines = lines
        self._separator = separator
        self._width = width
        self._path = path
        self._put_back: deque[Line] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while first := self._next_line():
            number, text = first
            if '"' in text:
                yield number, self._cells_with_quotes(first)
            else:
                yield number, text.split(self._separator)

    def _next_line(self) -> Line | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _cells_with_quotes(self, first: Line) -> list[str]:
        taken = [first]
        where = f"{self._path}, line {first[0]}"
        reader = csv.reader(self._feed(taken, where), delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if self._quotes_are_text([first]):
                return self._split_at_tabs(taken)
            cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
            raise InputError(f'{where}: {cause}. Inside a quoted field, write a quote as "".') from None
        is_suspect = len(taken) > 1 or len(cells) != self._width
        if is_suspect and self._quotes_are_text(taken):
            return self._split_at_tabs(taken)
        return cells

    def _feed(self, taken: list[Line], where: str) -> Iterator[str]:
        """The lines of a row for `csv.reader`: the one in `taken`, then as many as it asks for, which join `taken`."""
        _, text = taken[0]
        length = len(text)
        if text.count('"') % 2 == 0:  # The reader would refuse spaces after the last closing quote.
            text = text.rstrip(" ")
        yield text + "\n"
        while line := self._next_line():
            taken.append(line)
            _, text = line
            length += len(text) + 1
            if length > rows.MAX_ROW_CHARACTERS:
                raise rows.too_long(where)
            yield text + "\n"

    def _quotes_are_text(self, lines: list[Line]) -> bool:
        """Whether these are TSV lines that each split into a whole row with their quotes taken as text.

        Spreadsheets quote in TSV, but most programs write quotes there as ordinary text.
        """
        return self._separator == "\t" and all(text.count("\t") == self._width - 1 for _, text in lines if text)

    def _split_at_tabs(self, taken: list[Line]) -> list[str]:
        """The cells of the first line. The others are read again, as rows of their own."""
        (_, text), *others = taken
        self._put_back.extendleft(reversed(others))
        return text.split("\t")
