"""`gacc compare`: the keys that differ among runs, their scores and their curves."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gacc.launcher.config import latest
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder, run_search, text
from gacc.launcher.io.columns import columns
from gacc.launcher.io.streams import echo
from gacc.launcher.report.plot import MARKS, Series, mark, plot
from gacc.launcher.results import comparison, listing
from gacc.launcher.results.summary import Summary, summarise

_WIDTH = 80
"""The plot's width when the output is no terminal."""
_NARROWEST = 30
_WIDEST = 120
_HEIGHT = 16


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gacc compare", description="Show the keys that differ among runs, their scores, and their curves in one plot."
    )
    parser.add_argument(
        "runs", nargs="+", type=latest.argument, metavar="RUN", help="a run folder, a sweep's folder or `latest`"
    )
    parser.add_argument("--metric", default="loss", metavar="FIELD", help="the field of metrics.jsonl to plot (loss)")
    args = parser.parse_intermixed_args(argv)

    folders: dict[str, Path] = {}
    for path in args.runs:
        for folder in _named_by(path):
            folders.setdefault(os.path.realpath(folder), folder)
    if len(folders) > len(MARKS):
        raise InputError(f"These are {len(folders)} runs, and the most is {len(MARKS)}. `gacc runs` lists any number.")
    runs = list(map(summarise, folders.values()))
    curves = comparison.curves(runs, args.metric)

    marks = MARKS[: len(runs)]
    rows = [(letter, *listing.as_row(run)) for letter, run in zip(marks, runs, strict=True)]
    echo(columns([("", *listing.HEADER), *rows]))
    if differences := comparison.differences(runs):
        echo(f"\n{columns([['key', *marks], *differences])}")
    elif len(runs) > 1:
        echo("\nNo key differs.")
    echo(f"\n{columns([['score', *marks], *comparison.scores(runs)])}\n")
    _draw(runs, curves, args.metric)
    return 0


def _named_by(path: Path) -> list[Path]:
    """The run that `path` is or is a checkpoint of, else the runs under it, with a sweep's trials in their order."""
    if not os.path.isdir(path):  # noqa: PTH112  (pathlib raises where access is denied)
        raise InputError(f"{path} is not a folder. Name a run folder: `gacc runs` lists them.")
    found = run_search.find(path)
    if path in found:
        return [path]
    if found:
        return sorted(found, key=_in_numeric_order)
    if run := run_folder.run_of(path):
        return [run]
    raise InputError(f"{path} holds no run. Name a run folder: `gacc runs` lists them.")


def _in_numeric_order(run: Path) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in run.parts]


def _draw(runs: list[Summary], curves: list[Series], field: str) -> None:
    is_terminal = sys.stdout.isatty()
    console = Console(force_terminal=is_terminal, force_jupyter=False, highlight=False)
    width = min(max(console.width, _NARROWEST), _WIDEST) if is_terminal else _WIDTH
    title = text.printable(text.one_line(field), console.encoding)
    lines = plot(curves, title, width, _HEIGHT, console.options.ascii_only or not is_terminal)
    with console.capture() as drawn:
        for line in (*lines, *_legend(runs, curves, field, console.encoding)):
            console.print(line, soft_wrap=True)
    print(drawn.get(), end="")


def _legend(runs: list[Summary], curves: list[Series], field: str, encoding: str) -> Iterator[Text]:
    for index, (run, curve) in enumerate(zip(runs, curves, strict=True)):
        note = "" if curve.steps else f" (no {field})"
        if count := sum(map(math.isnan, curve.values)):
            note = f" ({count:,} non-finite value(s) left out)"
        yield Text.assemble("  ", mark(index), text.printable(text.one_line(f"  {run.folder}{note}"), encoding))
