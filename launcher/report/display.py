"""What a person sees: the opening summary, the progress and the result."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO, cast

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from gacc.launcher.io import text
from gacc.launcher.io.columns import columns
from gacc.launcher.io.streams import BestEffortStream
from gacc.launcher.report.curve import draw
from gacc.launcher.report.records import KEY_FIELDS, Outcome, Plan, Row
from gacc.launcher.report.totals import RunningTotals

_REDRAW_SECONDS = 0.25
_CURVE_WIDTH = 60
_CURVE_HEIGHT = 5
_IN_A_LINE = ("loss", "reward_margin", "reward_accuracy", "grad_norm")


class Display:
    """A live bar on a terminal; elsewhere, a plain line every `every` updates."""

    def __init__(self, stream: TextIO, every: int) -> None:
        self._stream = BestEffortStream(stream)
        self._console = Console(
            file=cast(TextIO, self._stream),
            force_terminal=stream.isatty(),
            force_jupyter=False,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._interactive = self._console.is_terminal and not self._console.is_dumb_terminal
        self._every = every
        self._summary = Plan(Path(), steps=0, first_step=0, lines={})
        self._totals = RunningTotals(0)
        self._live: Live | None = None
        self._started = time.monotonic()
        self._drawn = self._started

    def open(self, plan: Plan) -> None:
        self._summary = plan
        self._totals = RunningTotals(plan.first_step)
        self._started = time.monotonic()
        self._section("Plan", plan.lines)
        self._line("")
        if self._interactive:
            # No refresh thread: it would compete with the step, and loader workers fork from this process.
            self._live = Live(self._bar(), console=self._console, auto_refresh=False, transient=True)
            self._live.start(refresh=True)
            # A rank that is killed could not bring a hidden cursor back.
            self._console.show_cursor(True)

    def write(self, row: Row) -> None:
        if row["kind"] == "train":
            self._update(row)
        else:
            scores = {name: value for name, value in row.items() if name not in KEY_FIELDS}
            self._line(f"step {self._position(row['step'])}  {text.scores(scores)}", "cyan")

    def note(self, message: str, warning: bool = False) -> None:
        if warning:
            self._line(f"warning: {message}", "yellow")
        else:
            self._line(message)

    def close(self, outcome: Outcome | None) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
        if outcome is not None:
            self._line("")
            self._section("Finished" if outcome.finished else "Stopped early", self._result(outcome))
            self._curve()
        self._stream.release()

    def _update(self, row: Row) -> None:
        self._totals.add(row)
        if row["skipped"]:
            self._print_skip(row)
        elif self._live is None:
            self._print_progress(row)
        else:
            self._redraw(self._live, row["step"])

    def _print_skip(self, row: Row) -> None:
        scale = row.get("loss_scale")
        if row.get("terms") == 0:
            why = "no loss terms"
        elif scale in (None, 1):
            why = "non-finite gradient"
        else:
            why = f"non-finite gradient at loss scale {scale:g}"
        self._line(f"step {self._position(row['step'])}  update skipped: {why}", "yellow")

    def _print_progress(self, row: Row) -> None:
        step = row["step"]
        is_first_or_last = step in (self._summary.first_step + 1, self._summary.steps)
        if step % self._every == 0 or is_first_or_last:
            values = text.scores({name: row[name] for name in _IN_A_LINE if name in row})
            parts = [f"step {self._position(step)}", values, f"lr {row['lr']:.2e}", *self._pace()]
            self._line("  ".join(parts))

    def _redraw(self, live: Live, step: int) -> None:
        now = time.monotonic()
        if now - self._drawn >= _REDRAW_SECONDS or step == self._summary.steps:
            self._drawn = now
            live.update(self._bar(), refresh=True)

    def _position(self, step: int) -> str:
        total = str(self._summary.steps)
        return f"{step:>{len(total)}}/{total}"

    def _pace(self) -> list[str]:
        pace = self._totals.pace()
        if pace is None:
            return []
        per_second, seconds = pace
        left = max(self._summary.steps - self._totals.step, 0) * seconds
        return [self._throughput(per_second), f"{text.duration(left)} left"]

    def _throughput(self, samples_per_second: float) -> str:
        last = self._totals.last
        if "tokens" not in last:
            return f"{text.rate(samples_per_second)} samples/s"
        tokens = samples_per_second * last["tokens"] / last["samples"]
        mfu = f", MFU {last['mfu'] * tokens / last['tokens_per_second']:.0%}" if "mfu" in last else ""
        return f"{text.rate(tokens)} tokens/s{mfu}"

    def _bar(self) -> RenderableType:
        """The progress line. On a narrow terminal the bar goes first, then the figures from the right."""
        totals = self._totals
        width = self._console.width
        loss = [] if totals.loss is None else [f"loss {text.number(totals.loss)}"]
        parts = [self._position(totals.step), *loss, *self._pace()]
        while len(parts) > 1 and len("  ".join(parts)) > width:
            parts.pop()
        figures = Text("  ".join(parts), no_wrap=True, overflow="crop")
        room = min(width - len(figures) - 2, 40)
        if room < 8:
            return figures
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=room)
        grid.add_row(ProgressBar(self._summary.steps, totals.step, width=room, complete_style="cyan"), figures)
        return grid

    def _result(self, outcome: Outcome) -> dict[str, str]:
        totals = self._totals
        skipped = f", {totals.skipped:,} skipped" if totals.skipped else ""
        lines = {"updates": f"{outcome.step:,} of {self._summary.steps:,}{skipped}"}
        lines["time"] = text.duration(time.monotonic() - self._started)
        if totals.seconds > 0:
            lines["time"] += f", {self._throughput(totals.samples / totals.seconds)}"
        if "peak_memory_bytes" in totals.last:
            lines["memory"] = f"{totals.last['peak_memory_bytes'] / 1e6:,.0f} MB at the most, on rank 0"
        if outcome.loss is not None:
            lines["loss"] = text.number(outcome.loss)
        if outcome.scores:
            lines["eval"] = text.scores(outcome.scores)
        return lines | outcome.lines | {"folder": str(self._summary.folder)}

    def _curve(self) -> None:
        room = self._console.width - 14 if self._interactive else _CURVE_WIDTH
        points = self._totals.curve.points(min(room, _CURVE_WIDTH))
        if len(points) < 2:
            return
        rows = draw(points, _CURVE_HEIGHT, self._console.options.ascii_only or not self._interactive)
        labels = [f"{max(points):.4g}", *[""] * (_CURVE_HEIGHT - 2), f"{min(points):.4g}"]
        margin = max(map(len, labels))
        self._line("")
        self._line("Training loss", "bold")
        for label, row in zip(labels, rows, strict=True):
            self._line(f"  {label:>{margin}} {row}", "cyan")

    def _section(self, title: str, lines: Mapping[str, str]) -> None:
        self._line(title, "bold")
        if not self._interactive or self._console.width < max(map(len, lines), default=0) + 24:
            self._line(columns(lines.items(), indent=2))
            return
        grid = Table.grid(padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True)
        grid.add_column(style="dim", no_wrap=True, overflow="crop")
        grid.add_column(overflow="fold")
        for label, value in lines.items():
            grid.add_row(self._text(label), self._text(value))
        self._console.print(grid)

    def _line(self, message: str, style: str = "") -> None:
        self._console.print(self._text(message, style), soft_wrap=True)

    def _text(self, message: str, style: str = "") -> Text:
        return Text(text.printable(message, self._console.encoding), style)
