from gacc.launcher.io import footer
from gacc.launcher.io.columns import columns, table


def test_cells_stay_text_and_align_by_their_width_on_screen():
    rows = [("[bold]a", ":smile:"), ("日本", "\x1b[31m" + "x " * 200 + "end")]
    assert columns(rows, indent=1) == " [bold]a  :smile:\n 日本     \\x1b[31m" + "x " * 200 + "end"


def test_numbers_align_right():
    assert columns([("a", "1"), ("bb", "100")], numeric=True) == "a      1\nbb   100"


def test_columns_that_a_terminal_has_no_room_for_go_under_their_row(monkeypatch):
    monkeypatch.setattr(footer, "room", lambda stream: 16)
    rows = [("run", "loss", "note"), ("first", "1.2345", "no checkpoint"), ("b", "2", "")]
    assert table(rows) == "run    loss\n    note\nfirst  1.2345\n    no checkpoint\nb      2"
