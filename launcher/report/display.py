"""What a person sees: the opening summary, the progress and the result."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO, cast

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gacc.launcher.io import footer, log_file, streams, text
from gacc.launcher.io.columns import labelled
from gacc.launcher.io.folding import fold
from gacc.launcher.report.curve import draw
from gacc.launcher.report.records import KEY_FIELDS, Outcome, Plan, Row
from gacc.launcher.report.totals import RunningTotals

_REDRAW_SECONDS = 0.25
_BAR_WIDTH = 40
_LEAST_BAR_WIDTH = 8
_CURVE_WIDTH = 60
_CURVE_HEIGHT = 5
_LABEL = r"(?m)^  \S.*?(?=  |$)"
_IN_A_LINE = ("loss", "reward_margin", "reward_accuracy", "grad_norm")


class Display:
    """A live view on a terminal. Elsewhere, and in the run's log, a plain line every `every` updates."""

    def __init__(self, stream: TextIO, every: int) -> None:
        self._terminal = streams.unwatched(stream)
        self._stream = streams.BestEffortStream(streams.watch(stream))
        self._console = Console(
            file=cast(TextIO, self._stream),
            force_terminal=stream.isatty(),
            force_jupyter=False,
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._interactive = footer.is_live(stream)
        self._every = every
        self._summary = Plan(Path(), steps=0, first_step=0, lines={})
        self._totals = RunningTotals(0)
        self._started = time.monotonic()
        self._drawn = self._started

    def open(self, plan: Plan) -> None:
        self._summary = plan
        self._totals = RunningTotals(plan.first_step)
        self._started = time.monotonic()
        self._section("Plan", plan.lines)
        self._line("")
        if self._interactive:
            self._draw()

    def write(self, row: Row) -> None:
        if row["kind"] == "train":
            self._update(row)
            return
        scores = {name: value for name, value in row.items() if name not in KEY_FIELDS}
        self._folded(f"step {self._position(row['step'])}  {text.scores(scores)}", "cyan")
        if self._interactive:
            self._draw()

    def note(self, message: str, warning: bool = False) -> None:
        if warning:
            self._folded(f"warning: {message}", "yellow")
        else:
            self._folded(message)

    def close(self, outcome: Outcome | None) -> None:
        if self._interactive:
            footer.show("view", (), self._terminal)
        if outcome is not None:
            self._line("")
            self._section(outcome.stop_reason.state.capitalize(), self._result(outcome))
            self._curve()
        self._stream.release()

    def _update(self, row: Row) -> None:
        self._totals.add(row)
        if row["skipped"]:
            self._print_skip(row)
            return
        step = row["step"]
        is_first_or_last = step in (self._summary.first_step + 1, self._summary.steps)
        if step % self._every == 0 or is_first_or_last:
            line = "  ".join([f"step {self._position(step)}", *self._figures(row)])
            if self._interactive:
                log_file.add(line)
            else:
                self._line(line)
        if self._interactive and (time.monotonic() - self._drawn >= _REDRAW_SECONDS or step == self._summary.steps):
            self._draw()

    def _print_skip(self, row: Row) -> None:
        scale = row.get("loss_scale")
        if row.get("terms") == 0:
            why = "no loss terms"
        elif scale in (None, 1):
            why = "non-finite gradient"
        else:
            why = f"non-finite gradient at loss scale {scale:g}"
        self._folded(f"step {self._position(row['step'])}  update skipped: {why}", "yellow")

    def _figures(self, row: Row) -> list[str]:
        return [_scores(row, _IN_A_LINE), f"lr {row['lr']:.2e}", *self._pace(), *self._epoch(), *_memory(row)]

    def _epoch(self) -> list[str]:
        plan = self._summary
        if not plan.epoch_samples:
            return []
        return [f"epoch {(plan.first_sample + self._totals.samples) / plan.epoch_samples:.2f}"]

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

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        with self._console.capture() as drawn:
            for line in self._view(footer.width(self._terminal)):
                self._console.print(line, soft_wrap=True)
        footer.show("view", drawn.get().splitlines(), self._terminal)

    def _view(self, width: int) -> list[Text]:
        """The progress, and under it the last update's figures. A narrow terminal gets no bar, and more lines."""
        totals = self._totals
        loss = [] if totals.loss is None else [f"loss {text.number(totals.loss)}"]
        figures = "  ".join([self._position(totals.step), *loss, *self._pace()])
        lines = [Text(line) for line in fold(figures, width)]
        room = min(width - len(figures) - 2, _BAR_WIDTH, width // 4)
        if room >= _LEAST_BAR_WIDTH:
            bar = text.bar(totals.step / max(self._summary.steps, 1), room, self._console.encoding)
            lines = [Text.assemble((bar, "cyan"), " ", figures)]
        if row := totals.last:
            details = [*self._epoch(), f"lr {row['lr']:.2e}", _scores(row, _IN_A_LINE[1:]), *_memory(row)]
            lines += map(Text, fold("  ".join(details), width))
        return lines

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
        shown = {self._printable(label): self._printable(str(value)) for label, value in lines.items()}
        section = Text(labelled(shown, footer.room(self._terminal), indent=2))
        section.highlight_regex(_LABEL, "dim")
        self._console.print(section, soft_wrap=True)

    def _folded(self, message: str, style: str = "") -> None:
        """Prints a message. On a terminal, what does not fit goes on in indented lines."""
        for line in self._printable(message).split("\n"):
            fits = cell_len(line) <= footer.room(self._terminal)
            self._line(line if fits else "\n  ".join(fold(line, footer.room(self._terminal) - 2)), style)

    def _line(self, message: str, style: str = "") -> None:
        self._console.print(self._text(message, style), soft_wrap=True)

    def _text(self, message: str, style: str = "") -> Text:
        return Text(self._printable(message), style)

    def _printable(self, message: str) -> str:
        return text.printable(message, self._console.encoding)


def _scores(row: Row, names: Sequence[str]) -> str:
    return text.scores({name: row[name] for name in names if name in row})


def _memory(row: Row) -> list[str]:
    return [f"memory {text.size(row['peak_memory_bytes'])}"] if "peak_memory_bytes" in row else []
