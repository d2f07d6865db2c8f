"""A loss curve of any length in fixed memory, and its drawing."""

from statistics import fmean

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII = " ...::::#"


class Curve:
    """Means over equal spans of updates. When there are too many, neighbours merge."""

    def __init__(self, capacity: int = 512) -> None:
        self._capacity = capacity // 2 * 2
        self._means: list[float] = []
        self._span = 1
        self._sum = 0.0
        self._count = 0

    def add(self, value: float) -> None:
        self._sum += value
        self._count += 1
        if self._count < self._span:
            return
        self._means.append(self._sum / self._span)
        self._sum = 0.0
        self._count = 0
        if len(self._means) == self._capacity:
            self._means = [(a + b) / 2 for a, b in zip(self._means[::2], self._means[1::2], strict=True)]
            self._span *= 2

    def points(self, most: int) -> list[float]:
        """The curve as at most that many means."""
        means = list(self._means)
        if self._count:
            means.append(self._sum / self._count)
        total = len(means)
        count = min(most, total)
        return [fmean(means[i * total // count : (i + 1) * total // count]) for i in range(count)]


def draw(points: list[float], height: int, ascii_only: bool) -> list[str]:
    """Draws one column for each point, top row first. The lowest point keeps the thinnest mark."""
    marks = _ASCII if ascii_only else _BLOCKS
    low = min(points)
    spread = max(points) - low or 1
    eighths = [1 + round((point - low) / spread * (8 * height - 1)) for point in points]
    lines = []
    for row in reversed(range(height)):
        filled = [min(max(level - 8 * row, 0), 8) for level in eighths]
        lines.append("".join(marks[each] for each in filled).rstrip())
    return lines
