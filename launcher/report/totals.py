"""Running totals of the training rows, for the display."""

import math
from collections import deque
from statistics import median

from gacc.launcher.report.curve import Curve
from gacc.launcher.report.records import Row


class RunningTotals:
    def __init__(self, step: int) -> None:
        self.step = step
        self.loss: float | None = None
        self.skipped = 0
        self.samples = 0
        self.seconds = 0.0
        self.last: Row = {}
        self.curve = Curve()
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)

    def add(self, row: Row) -> None:
        self.step = row["step"]
        self.last = row
        self.samples += row["samples"]
        self.seconds += row["seconds"]
        self._recent.append((row["samples"], row["seconds"]))
        if row["skipped"]:
            self.skipped += 1
        elif row["loss"] is not None and math.isfinite(row["loss"]):
            self.loss = row["loss"]
            self.curve.add(row["loss"])

    def pace(self) -> tuple[float, float] | None:
        """Samples a second and seconds an update, lately. The median ignores a slow, compiling update."""
        if not self._recent:
            return None
        samples, seconds = (median(column) for column in zip(*self._recent, strict=True))
        return (samples / seconds, seconds) if seconds > 0 else None
