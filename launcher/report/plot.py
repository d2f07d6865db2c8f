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
        self.steps, self.values = array("q"), array("d")

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)


def mark(index: int) -> Text:
    return Text(MARKS[index], _COLOURS[index % len(_COLOURS)])


def plot(curves: Sequence[Series], title: str, width: int, height: int, ascii_only: bool) -> list[Text]:
    """The plot's lines, of at most `width` characters. A column shows the mean of the steps that fall in it."""
    first = min((min(curve.steps) for curve in curves if curve.steps), default=0)
    last = max((max(curve.steps) for curve in curves if curve.steps), default=0)
    columns = width - _MARGIN - 1
    means = [_by_column(curve, first, (columns - 1) / (last - first or 1)) for curve in curves]
    if not (finite := [value for each in means for value in each.values() if not math.isnan(value)]):
        return [Text(f"{title}: no finite value to plot")]
    is_log = min(finite) > 0 and max(finite) > _LOG_RATIO * min(finite)
    scale, unscale = (math.log, math.exp) if is_log else (float, float)
    low, high = scale(min(finite)), scale(max(finite))
    top = height - 1 if high > low else 0

    owners: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, each in enumerate(means):
        levels = {column: (scale(value) - low) / (high - low or 1) * top for column, value in each.items()}
        for cell in _joined(levels):
            owners[cell].append(index)
    grid = [[Text(" ")] * columns for _ in range(top + 1)]
    drawn: Counter[int] = Counter()
    for (column, row), indices in sorted(owners.items()):  # Curves that coincide take turns, so none is hidden.
        drawn[index := min(indices, key=drawn.__getitem__)] += 1
        grid[row][column] = mark(index)

    side, side_tick, corner, base, base_tick = "|++-+" if ascii_only else "│┤└─┬"
    ticks = _labels([unscale(low + (high - low) * row / (top or 1)) for row in range(0, top + 1, _ROWS_A_TICK)])
    lines = [Text(f"{title} by step{' (log scale)' * is_log}", "bold")]
    for row in reversed(range(top + 1)):
        label, edge = ("", side) if row % _ROWS_A_TICK else (ticks[row // _ROWS_A_TICK], side_tick)
        lines.append(Text.assemble(f"{label:>{_MARGIN - 1}} {edge}", *grid[row]))
        lines[-1].rstrip()
    axis, steps = [base] * columns, ""
    for step in _round_steps(first, last, max(columns // (len(str(last)) + _TICK_GAP), 1)):
        axis[column := round((step - first) * (columns - 1) / (last - first or 1))] = base_tick
        if (start := min(_MARGIN + 1 + column - len(str(step)) // 2, width - len(str(step)))) > len(steps):
            steps = f"{steps:<{start}}{step}"
    return [*lines, Text(f"{'':{_MARGIN}}{corner}{''.join(axis)}"), Text(steps)]


def _by_column(curve: Series, first: int, columns_a_step: float) -> dict[int, float]:
    """The mean of each column's finite values; NaN where it has only others."""
    groups: dict[int, list[float]] = defaultdict(list)
    for step, value in zip(curve.steps, curve.values, strict=True):
        groups[round((step - first) * columns_a_step)].append(value)
    return {column: fmean([x for x in groups[column] if x == x] or [math.nan]) for column in sorted(groups)}


def _joined(levels: dict[int, float]) -> Iterator[tuple[int, int]]:
    """The column and row of each point, and of the straight lines between them. NaN leaves a gap."""
    yield from ((column, round(level)) for column, level in levels.items() if not math.isnan(level))
    for (left, start), (right, end) in itertools.pairwise(levels.items()):
        for column in range(left + 1, right) if not math.isnan(start + end) else ():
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
