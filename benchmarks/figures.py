"""What is measured of a trainer."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


def median_and_range(values: Sequence[float], digits: int = 0, unit: str = "") -> str:
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return median_and_range([each * 1e3 for each in seconds])


@dataclass
class Figures:
    turns: list[float] = field(default_factory=list)
    """Seconds for an update, in each turn."""
    losses: list[float] = field(default_factory=list)
    sent: float = 0
    """Bytes that all the ranks together sent for an update."""
    peak: int = 0
    """The most bytes that any rank has held: resident on a CPU, of tensors on a GPU."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def timing(self) -> str:
        return milliseconds(self.turns)

    def speed_over(self, other: "Figures") -> str:
        """The median and range of the ratios, turn by turn."""
        ratios = [theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True)]
        return median_and_range(ratios, digits=2, unit="x")
