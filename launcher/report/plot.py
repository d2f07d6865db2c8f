"""Several curves in one plot of characters, on shared axes."""

import itertools
import math
import string
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.text import Text

MARKS = string.ascii_uppercase + string.ascii_lowercase + string.digits
"""What each curve is drawn with, so that none needs a colour to be told apart."""
_COLOURS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_LOG_RATIO = 100
"""Positive values that span a larger factor get a log scale, so that one diverged run does not flatten the rest."""
_MARGIN = 10
_ROWS_A_TICK = 5
_TICK_GAP = 8


class Series:
    """Values by step. NaN stands for one that was not finite."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)


def mark(index: int) -> Text:
    return Text(MARKS[index], _COLOURS[index % len(_COLOURS)])


class _ValueAxis:
    """The vertical axis: the row that each value lies in, counted from the bottom."""

    def __init__(self, values: list[float], height: int) -> None:
        self.is_log = min(values) > 0 and max(values) > _LOG_RATIO * min(values)
        self._low = self._scaled(min(values))
        self._spread = self._scaled(max(values)) - self._low
        self.top_row = height - 1 if self._spread else 0

    def row(self, value: float) -> float:
        return (self._scaled(value) - self._low) / (self._spread or 1) * self.top_row

    def value(self, row: int) -> float:
        scaled = self._low + self._spread * row / (self.top_row or 1)
        return math.exp(scaled) if self.is_log else scaled

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.is_log else value


def plot(curves: Sequence[Series], title: str, width: int, height: int, ascii_only: bool) -> list[Text]:
    """The plot's lines, of at most `width` characters. A column shows the mean of the steps that fall in it."""
    first = min((min(curve.steps) for curve in curves if curve.steps), default=0)
    last = max((max(curve.steps) for curve in curves if curve.steps), default=0)
    columns = width - _MARGIN - 1
    means = [_by_column(curve, first, (columns - 1) / (last - first or 1)) for curve in curves]
    finite = []
    for by_column in means:
        finite += [value for value in by_column.values() if not math.isnan(value)]
    if not finite:
        return [Text(f"{title}: no finite value to plot")]
    axis = _ValueAxis(finite, height)
    scale = " (log scale)" if axis.is_log else ""
    return [
        Text(f"{title} by step{scale}", "bold"),
        *_labelled_rows(_grid(means, axis, columns), axis, ascii_only),
        *_step_axis(first, last, columns, ascii_only),
    ]


def _grid(means: list[dict[int, float]], axis: _ValueAxis, columns: int) -> list[list[Text]]:
    """The curves' marks, by row and column."""
    owners: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, by_column in enumerate(means):
        for cell in _joined({column: axis.row(value) for column, value in by_column.items()}):
            owners[cell].append(index)
    grid = [[Text(" ")] * columns for _ in range(axis.top_row + 1)]
    drawn: Counter[int] = Counter()
    for (column, row), indices in sorted(owners.items()):
        index = min(indices, key=drawn.__getitem__)  # Curves that coincide take turns, so none is hidden.
        drawn[index] += 1
        grid[row][column] = mark(index)
    return grid


def _labelled_rows(grid: list[list[Text]], axis: _ValueAxis, ascii_only: bool) -> Iterator[Text]:
    side, tick = "|+" if ascii_only else "│┤"
    tick_rows = range(0, len(grid), _ROWS_A_TICK)
    labels = dict(zip(tick_rows, _labels([axis.value(row) for row in tick_rows]), strict=True))
    for row in reversed(range(len(grid))):
        edge = tick if row in labels else side
        line = Text.assemble(f"{labels.get(row, ''):>{_MARGIN - 1}} {edge}", *grid[row])
        line.rstrip()
        yield line


def _step_axis(first: int, last: int, columns: int, ascii_only: bool) -> list[Text]:
    """The horizontal axis, and the line of steps under its ticks."""
    corner, base, tick = "+-+" if ascii_only else "└─┬"
    width = _MARGIN + 1 + columns
    most_ticks = max(columns // (len(str(last)) + _TICK_GAP), 1)
    axis = [base] * columns
    labels = ""
    for step in _round_steps(first, last, most_ticks):
        column = round((step - first) * (columns - 1) / (last - first or 1))
        axis[column] = tick
        label = str(step)
        start = min(_MARGIN + 1 + column - len(label) // 2, width - len(label))
        if start > len(labels):
            labels = labels.ljust(start) + label
    return [Text(" " * _MARGIN + corner + "".join(axis)), Text(labels)]


def _by_column(curve: Series, first: int, columns_a_step: float) -> dict[int, float]:
    """The mean of each column's finite values; NaN where it has only others."""
    groups: dict[int, list[float]] = defaultdict(list)
    for step, value in zip(curve.steps, curve.values, strict=True):
        groups[round((step - first) * columns_a_step)].append(value)
    means = {}
    for column in sorted(groups):
        finite = [value for value in groups[column] if not math.isnan(value)]
        means[column] = fmean(finite) if finite else math.nan
    return means


def _joined(levels: dict[int, float]) -> Iterator[tuple[int, int]]:
    """The column and row of each point, and of the straight lines between them. NaN leaves a gap."""
    yield from ((column, round(level)) for column, level in levels.items() if not math.isnan(level))
    for (left, start), (right, end) in itertools.pairwise(levels.items()):
        if math.isnan(start) or math.isnan(end):
            continue
        for column in range(left + 1, right):
            yield column, round(start + (end - start) * (column - left) / (right - left))


def _labels(values: list[float]) -> list[str]:
    """The values with the fewest digits, from three on, that tell them apart, as far as the margin has room."""
    forms = [[f"{value:#.{digits}g}".rstrip(".") for value in values] for digits in (3, 4, 5, 6, 7, 2)]
    fitting = [labels for labels in forms if max(map(len, labels)) < _MARGIN]
    return next((labels for labels in fitting if len(set(labels)) == len(labels)), fitting[0])


def _round_steps(first: int, last: int, most: int) -> list[int]:
    """The first and last step, and multiples of a round number that keep clear of them."""
    gaps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    gap = next(gap for gap in gaps if gap * most >= last - first)
    inner = [step for step in range(first // gap * gap, last, gap) if min(step - first, last - step) >= gap * 0.7]
    return [first, *inner, last] if last > first else [first]
