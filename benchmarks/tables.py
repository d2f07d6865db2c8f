"""Printing figures as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.figures import Figures


def megabytes(count: float, digits: int = 0) -> str:
    return f"{count / 1e6:.{digits}f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def trainers(title: str, figures: Mapping[str, Figures], timed: str = "an update") -> None:
    """The first trainer is gacc, whose speed is given over each of the others."""
    ours = next(iter(figures))
    rows = []
    for name, each in figures.items():
        speed = "" if name == ours else figures[ours].speed_over(each)
        last_loss = f"{each.losses[-1]:.4f}"
        rows.append((name, each.timing(), megabytes(each.sent, 1), megabytes(each.peak), last_loss, speed))
    table(title, ("trainer", f"ms for {timed}", "MB sent", "peak MB", "last loss", f"speed of {ours}"), rows)


def optimizers(title: str, figures: Mapping[str, Figures]) -> None:
    """The last optimizer is the baseline, over which each speed is given."""
    *_, baseline = figures.values()
    rows = [(name, each.timing(), megabytes(each.sent), each.speed_over(baseline)) for name, each in figures.items()]
    table(title, ("", "ms", "MB sent", "speed"), rows)
