import errno
import io
import re
import tracemalloc
from pathlib import Path

import pytest

from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.report import display as display_module
from gacc.launcher.report.curve import Curve, draw
from gacc.launcher.report.display import Display
from gacc.launcher.report.records import Outcome, Plan


class Stream(io.TextIOWrapper):
    def __init__(self, terminal, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding=encoding, newline="")
        self.terminal = terminal

    def isatty(self):
        return self.terminal

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode(self.encoding)


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")


def row(step, **changes):
    values = {"kind": "train", "attempt": step, "step": step, "loss": 1 + 1 / step, "grad_norm": 1.0}
    return values | {"lr": 1e-3, "loss_scale": 8.0, "skipped": False, "samples": 8, "seconds": 0.5} | changes


def show_run(stream, label="ranks", value="2"):
    display = Display(stream, every=10)
    display.note(value, warning=True)
    display.open(Plan(Path(value), 25, 0, {label: value}))
    for step in range(1, 26):
        display.write(row(step))
        if step == 10:
            display.write(row(step, skipped=True, loss=None, grad_norm=None))
    display.write({"kind": "eval", "attempt": 26, "step": 25, "eval_loss": 1.25, label: None})
    display.close(Outcome(25, loss=1.04, scores={"eval_loss": 1.25, label: None}))
    return stream.text()


def test_a_file_gets_plain_lines_at_the_interval():
    out = show_run(Stream(terminal=False))
    assert re.findall(r"step +(\d+)/25  loss", out) == ["1", "10", "20", "25"]
    assert "step 10/25  loss 1.1000  grad_norm 1.0000  lr 1.00e-03  16 samples/s  0:08 left" in out
    assert "step 10/25  update skipped: non-finite gradient at loss scale 8" in out
    assert "step 25/25  eval_loss 1.2500" in out
    assert "25 of 25, 1 skipped" in out
    assert out.isascii() and "\x1b" not in out and "\r" not in out


def test_a_terminal_gets_a_bar_and_a_curve():
    out = show_run(Stream(terminal=True))
    assert "━" in out and "25/25  loss 1.0400  16 samples/s  0:00 left" in out
    assert "█" in out and "step 10/25  loss" not in out


def test_the_live_view_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    stream = Stream(terminal=True)
    display = Display(stream, every=10)
    display.open(Plan(Path(), 100_000, 99_999, {}, epoch_samples=16, first_sample=32))
    speed = {"tokens": 4_000_000, "tokens_per_second": 8e6, "mfu": 0.4, "peak_memory_bytes": 71.2e9}
    display.write(row(100_000, **speed))
    display.close(None)
    progress, details = re.sub(r"\x1b(\[[\d?;]*\w|\w)", "", stream.text()).split("\r\n")[-3:-1]
    assert progress.endswith("━ 100000/100000  loss 1.0000  8,000,000 tokens/s, MFU 40%  0:00 left")
    assert details == "epoch 2.50  lr 1.00e-03  grad_norm 1.0000  memory 71.2 GB" and len(progress) <= 80


@pytest.mark.parametrize("columns", range(40, 81, 5))
def test_no_score_is_parted_from_its_name(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    stream = Stream(terminal=True)
    display = Display(stream, every=10)
    scores = {f"top_{number}_accuracy": 0.125 for number in range(9)}
    display.write({"kind": "eval", "attempt": 1, "step": 1, **scores})
    display.close(Outcome(1, scores=scores))
    lines = re.sub(r"\x1b(\[[\d?;]*\w|\w)", "", stream.text()).splitlines()
    assert max(map(len, lines)) <= columns
    assert all(sum(f"{name} 0.1250" in line for line in lines) == 2 for name in scores)


@pytest.mark.parametrize(
    ("reason", "title"), [("finished", "Finished"), ("patience", "Stopped early"), ("signal", "Unfinished")]
)
def test_the_summary_has_the_word_of_gacc_runs(reason, title):
    stream = Stream(terminal=False)
    Display(stream, every=10).close(Outcome(1, stop_reason=StopReason(reason)))
    assert stream.text().splitlines()[1] == title


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp437"])
@pytest.mark.parametrize("columns", [1, 12, 30, 80])
def test_narrow_and_non_utf8_terminals(monkeypatch, encoding, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    out = show_run(Stream(True, encoding), value="文\udcff" + "long" * 40)
    assert r"\u6587\udcff" in out and "Finished" in out


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_is_neither_markup_nor_control_codes(terminal):
    out = show_run(Stream(terminal), label="[/x]\x07", value="[red]:smile:\x1b]0;t\x9b\u202e")
    assert out.count(r"[red]:smile:\x1b]0;t\x9b\u202e") == 3
    assert out.count(r"[/x]\x07") == 3
    assert not re.search("\x07|\x1b\\]|\x9b|\u202e", out)


def test_updates_between_redraws_write_nothing_and_keep_no_memory(monkeypatch):
    monkeypatch.setattr(display_module.time, "monotonic", lambda: 0.0)
    stream = Stream(terminal=True)
    display = Display(stream, every=1)
    display.open(Plan(Path(), 10**6, 0, {}))
    opening = stream.text()
    tracemalloc.start()
    for step in range(1, 30_000):
        display.write(row(step))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    after = stream.text()
    display.close(None)
    assert after == opening
    assert peak < 100_000


def test_the_curve_keeps_the_means_of_equal_spans():
    curve = Curve(capacity=8)
    for value in range(64):
        curve.add(value)
    assert curve.points(4) == [7.5, 23.5, 39.5, 55.5]


def test_drawing():
    assert draw([3.0, 2.0, 1.0], height=2, ascii_only=False) == ["█▁", "██▁"]
    assert draw([1.0, 1.0], height=2, ascii_only=True) == ["", ".."]


def test_a_terminal_that_drops_under_the_live_bar_raises_nothing(capsys):
    stream = Stream(terminal=True)
    display = Display(stream, every=10)
    display.open(Plan(Path(), 1, 0, {}))

    def hung_up(text):
        raise OSError(errno.EIO, "Input/output error")

    stream.write = hung_up
    display.write(row(1))
    display.close(Outcome(1))
    assert capsys.readouterr().err.count("the output cannot be written") == 1
