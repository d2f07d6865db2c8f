import re
import sys

import pytest
import yaml

from gacc.launcher.commands.main import main
from gacc.launcher.config import load
from tests.cli import gacc_here, read_config
from tests.run_folders import eval_row, train_rows, write_run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(out, title):
    """The rows of the table whose first heading is `title`."""
    (block,) = [block for block in out.split("\n\n") if block.startswith(f"{title} ")]
    return {name: cells for name, *cells in (re.split("  +", line) for line in block.splitlines()[1:])}


def test_only_keys_that_mean_something_differ():
    for name, seq_len in ("old", 128), ("new", 64):
        data = {"path": None, "seq_len": seq_len, "shuffle": True, "workers": 0}
        path = write_run(name, {"data": data, "task.data": dict(data), "task._inherited_": [name]}) / "config.yaml"
    tree = load.to_dict(read_config(path))  # With the keys that gacc has gained since.
    tree["task"]["data"], tree["lora"]["rank"] = dict(tree["data"]), 4
    path.write_text(yaml.safe_dump(tree).replace("lr: 0.1", "lr: 1e-1"))
    differing = table(gacc_here("compare", "old", "new").out, "key")
    assert differing == {"data.seq_len": ["128", "64"], "lora.rank": ["null", "4"]}


def test_long_values_show_where_they_differ():
    for name in "ab":
        write_run(name, {"data.path": f"/{'x' * 90}/{name}/{'y' * 90}"})
    first, second = table(gacc_here("compare", "a", "b").out, "key")["data.path"]
    assert "x/a/y" in first and "x/b/y" in second and len(first) < 60


def test_scores_stand_side_by_side():
    write_run("a", rows=[*train_rows([3, 2]), eval_row(1, eval_loss=1.5), eval_row(2, eval_loss=2.5)])
    write_run("b", {"eval.metric": "eval_auc", "eval.mode": "max"}, [eval_row(2, eval_loss=None, eval_auc=0.5)])
    assert table(gacc_here("compare", "a", "b").out, "score") == {
        "last loss": ["2.0000", "-"],
        "last eval_loss": ["2.5000", "non-finite"],
        "last eval_auc": ["-", "0.5000"],
        "best eval_loss (min)": ["1.5000 at 1", "-"],
        "best eval_auc (max)": ["-", "0.5000 at 2"],
    }


def test_a_sweep_gives_its_trials_in_order_and_each_run_is_shown_once():
    for trial in 10, 2, 0:
        write_run(f"runs/sweep/{trial}")
    out = gacc_here("compare", "runs/sweep", "latest", "runs/sweep/2/checkpoints/step-2").out
    assert out.endswith("  A  runs/sweep/0\n  B  runs/sweep/2\n  C  runs/sweep/10\n") and "No key differs." in out


def test_any_field_is_plotted_and_the_legend_says_what_is_missing():
    write_run("a", rows=[*train_rows([3, None, 2]), {"kind": "log", "step": 3, "mine": 7, "words": "x"}])
    write_run("b", rows=[])
    out = gacc_here("compare", "a", "b").out
    assert out.isascii() and out.endswith("  A  a (1 non-finite value(s) left out)\n  B  b (no loss)\n")
    assert "mine by step\n     7.00 +A\n" in gacc_here("compare", "a", "--metric", "mine", "b").out
    assert "no finite value" in gacc_here("compare", "b").out
    done = gacc_here("compare", "a", "b", "--metric", "mien")
    assert (done.status, done.out) == (2, "") and "Did you mean mine? Valid: loss, mine." in done.err


def test_a_terminal_gets_colours_within_its_width(monkeypatch, capsys):
    write_run("a", rows=train_rows([3, 2]))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["compare", "a"]) == 0
    drawn = capsys.readouterr().out.partition("by step")[2]
    assert "\x1b[36mA" in drawn and "└" in drawn
    assert max(map(len, re.sub(r"\x1b\[\d*m", "", drawn).splitlines())) == 50


def test_users_text_stays_text():
    odd = "[red]\x1b[31m\nx"
    write_run(f"runs/{odd}", {"data.path": odd, f"task.{odd}": 1}, [eval_row(1, **{odd: 1})], stopped=odd)
    write_run("runs/plain")
    for done in gacc_here("runs"), gacc_here("compare", "runs", "--metric", odd):
        assert "\x1b" not in done.out and "\nx" not in done.out and "runs/[red]\\x1b[31m\\nx" in done.out


@pytest.mark.parametrize(("name", "message"), [("nowhere", "is not a folder"), (".", "holds no run")])
def test_what_is_no_run_is_refused(name, message):
    done = gacc_here("compare", name)
    assert done.status == 2 and message in done.err
