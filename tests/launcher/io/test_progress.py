import io
import subprocess
import sys
import threading

from gacc.launcher.io import progress


def stderr(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    return stream


def test_a_terminal_shows_the_innermost_phase_and_then_erases_it(monkeypatch, capsys):
    stream = stderr(monkeypatch, is_terminal=True)
    threads = threading.active_count()
    with progress.phase("Outer"):
        with progress.phase("Inner\x1b]0;"):
            assert r"Inner\x1b]0;..." in stream.getvalue()
        assert stream.getvalue().count("Outer...") >= 2
        with progress.silenced(True), progress.phase("Another rank's"):
            pass
    assert "Another" not in stream.getvalue() and stream.getvalue().endswith("\x1b[J\x1b8")
    assert sys.stderr is stream and threading.active_count() <= threads and capsys.readouterr().out == ""


def test_a_file_gets_one_line_for_a_slow_phase_and_none_for_a_quick_one(monkeypatch):
    stream = stderr(monkeypatch, is_terminal=False)
    with progress.phase("Quick"):
        pass
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.001)
    for _ in range(2):
        with progress.phase("Slow"):
            while not stream.getvalue():
                threading.Event().wait(0.001)
    assert stream.getvalue() == "gacc: Slow...\n"


def test_the_first_sign_waits_for_no_large_import():
    code = "import sys, gacc.launcher.commands.main; print(*{'torch', 'hydra', 'rich', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
