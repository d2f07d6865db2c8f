"""Reads CSV and TSV. The header tells the separator, and whatever stands above it is a title."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.recipes.data.formats import decoding, rows
from gacc.recipes.data.formats.rows import Advance, Document, Fields, folded

MAX_TITLE_LINES = 100

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\x1f"  # With one column there is nothing to separate, and commas are text.

Lines = Iterator[tuple[int, str]]


def read(path: Path, fields: Fields, advance: Advance) -> Iterator[Document]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * rows.MAX_ROW_CHARACTERS))
    lines = decoding.lines(path, advance, fields.encoding)
    if (found := _header(lines, fields, path)) is None:
        return
    number, separator, header = found
    places = fields.find(header, f"{path}, line {number}")
    names = [header[place] for place in places]
    named = max(place for place, name in enumerate(header, start=1) if name)
    for number, cells in _Records(lines, separator, len(header), path):
        cells = [cell.strip(" \t") for cell in cells]
        if not any(cells) or (cells == header and named > 1):  # Joined files repeat the header.
            continue
        where = f"{path}, line {number}"
        if len(cells) < named or any(cells[len(header) if fields.legacy else named :]):
            raise InputError(
                f"{where}: the row has {len(cells)} field(s) and the header has {named}. Mend the row: text that "
                f"holds {separator!r} or a line break needs double quotes around it."
            )
        yield fields.document([cells[place] for place in places], where, names=names, kind="cells")


def _header(lines: Lines, fields: Fields, path: Path) -> tuple[int, str, list[str]] | None:
    """Finds the first line that names the text field: its number, separator and names. None for an empty file."""
    wanted = set(map(folded, fields.marks()))
    likeliest: tuple[int, list[str]] | None = None
    widths: list[int] = []
    for number, line in itertools.islice((pair for pair in lines if pair[1].strip()), MAX_TITLE_LINES):
        readings = [(separator, _names(line, separator)) for separator in _SEPARATORS]
        readings.sort(key=lambda reading: -len(reading[1]))
        for separator, names in readings:
            if wanted & set(map(folded, names)) and not _is_a_row(names, widths):
                return number, separator if len(names) > 1 else _ONE_COLUMN, names
        names = [name for name in readings[0][1] if name]
        widths.append(len(names))
        if likeliest is None or len(likeliest[1]) < 2 <= len(names):
            likeliest = number, names
    if likeliest is not None:
        where = f"{path}, line {likeliest[0]}, taken as the header"
        fields.find(likeliest[1], where)
        raise InputError(f"{where}: it looks like a row of data. Put the names of the fields on the first line.")
    return None


def _is_a_row(cells: list[str], widths_above: list[int]) -> bool:
    """Whether a line is data, not the header: under a header that lacks the text field, a row may hold its name."""
    has_values = any(cell.isdecimal() or len(cell.split()) > 3 for cell in cells)
    return has_values and len(cells) in widths_above


def _names(line: str, separator: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


class _Records:
    """Numbered rows of cells. A row takes more than one line if a quoted cell holds a line break."""

    def __init__(self, lines: Lines, separator: str, width: int, path: Path) -> None:
        self._lines, self._separator, self._width, self._path = lines, separator, width, path
        self._put_back: deque[tuple[int, str]] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while first := self._next_line():
            number, line = first
            yield number, self._quoted(first) if '"' in line else line.split(self._separator)

    def _next_line(self) -> tuple[int, str] | None:
        return self._put_back.popleft() if self._put_back else next(self._lines, None)

    def _quoted(self, first: tuple[int, str]) -> list[str]:
        taken, where = [first], f"{self._path}, line {first[0]}"
        reader = csv.reader(self._feed(taken, where), delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if self._is_unquoted(taken[:1]):
                return self._literally(taken)
            cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
            raise InputError(f'{where}: {cause}. Inside a quoted field, write a quote as "".') from None
        is_odd = len(taken) > 1 or len(cells) != self._width
        return self._literally(taken) if is_odd and self._is_unquoted(taken) else cells

    def _feed(self, taken: list[tuple[int, str]], where: str) -> Iterator[str]:
        length = len(taken[0][1])
        yield taken[0][1].rstrip(" ") + "\n" if taken[0][1].count('"') % 2 == 0 else taken[0][1] + "\n"
        while line := self._next_line():
            taken.append(line)
            if (length := length + len(line[1]) + 1) > rows.MAX_ROW_CHARACTERS:
                raise rows.too_long(where)
            yield line[1] + "\n"

    def _is_unquoted(self, taken: list[tuple[int, str]]) -> bool:
        """Whether these are TSV lines that each split into a whole row with their quotes taken as text.

        Spreadsheets quote in TSV, but most programs write quotes there as ordinary text.
        """
        return self._separator == "\t" and all(line.count("\t") == self._width - 1 for _, line in taken if line)

    def _literally(self, taken: list[tuple[int, str]]) -> list[str]:
        self._put_back.extendleft(reversed(taken[1:]))
        return taken[0][1].split("\t")
