"""Printing figures as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.teams import Figures


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def trainers(title: str, figures: Mapping[str, Figures], ours: str) -> None:
    header = ("trainer", "ms for an update", "MB sent", "peak MB", "last loss", f"speed of {ours}")
    rows = [
        (name, f.timing(), f"{f.sent / 1e6:.1f}", f"{f.peak / 1e6:.0f}", f"{f.losses[-1]:.4f}",
         "" if name == ours else figures[ours].speed_over(f))
        for name, f in figures.items()
    ]  # fmt: skip
    table(title, header, rows)
