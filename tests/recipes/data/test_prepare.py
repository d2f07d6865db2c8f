"""The data path through the commands."""

import io
import os
import sys
from pathlib import Path

import pytest

from gacc.launcher.io import progress
from tests.cli import gacc, gacc_forked, gacc_here, metrics
from tests.recipes.data.corpora import TEXT, saved

SMALL = ["+recipe=bert", "device=cpu", "model.layers=1", "model.hidden=16", "batch.size=4", "train.steps=2"]

_SLOW_TASK = """
import time
from gacc.recipes.bert import BertTask
from gacc.recipes.data.text import corpus

def slowly(*args, tokenise=corpus.tokenise):
    with open("tokenised", "a") as file:
        file.write("once")
    time.sleep(12)
    tokenise(*args)

corpus.tokenise = slowly
"""


def test_tokenising_imports_no_torch():
    """Its processes would each pay for the import, and the benchmark would count torch's memory as theirs."""
    script = "import sys, benchmarks.prepare; assert 'torch' not in sys.modules"
    result = gacc(cwd=Path(__file__).parents[3], command=[sys.executable, "-c", script])
    assert result.status == 0, result.err


def test_prepare_fills_the_cache_and_makes_no_run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = saved(tmp_path, "[red]my[/red] text.txt", TEXT)
    result = gacc_here("prepare", *SMALL, f"data.path={path}", "data.cache_dir=cache", "run.dir=run", "launch.nproc=2")
    assert result.status == 0, result.err
    assert str(path) in result.out and "baseline" in result.out
    assert {entry.name for entry in tmp_path.iterdir()} == {"[red]my[", "cache"}
    assert len(list(tmp_path.glob("cache/tokens/*/tokens.bin"))) == 1


def test_bad_input_is_one_message_with_its_brackets(tmp_path):
    path = saved(tmp_path, "[bold]a.jsonl", '{"[/red]": 1}')
    result = gacc_here("prepare", *SMALL, f"data.path={path}")
    assert result.status == 2 and f"{path}, line 1" in result.err and "'[/red]'" in result.err


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_brackets_as_they_are(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("REDRAW_SECONDS", "LINE_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    with progress.progress("[/red]a[bold].txt", 200) as advance:
        advance(50)
    assert "[/red]a[bold].txt" in stream.getvalue() and "25%" in stream.getvalue()


@pytest.mark.slow
def test_ranks_outwait_their_time_out_while_one_tokenises_and_workers_fork_quietly(tmp_path):
    saved(tmp_path, "slow_task.py", _SLOW_TASK)
    keys = ["task._target_=slow_task.BertTask", "launch.nproc=2", "launch.timeout_s=5", "data.workers=1"]
    env = {name: value for name, value in os.environ.items() if name != "TOKENIZERS_PARALLELISM"}
    path = saved(tmp_path, "a.txt", TEXT)
    result = gacc("train", *SMALL, *keys, f"data.path={path}", "data.cache_dir=c", "run.dir=run", cwd=tmp_path, env=env)
    assert (result.status, result.err) == (0, "")
    assert (tmp_path / "tokenised").read_text() == "once"
    assert (tmp_path / "run/tokenizer/tokenizer.json").is_file()


@pytest.mark.slow
def test_a_resume_on_other_text_is_refused_unless_it_is_allowed(tmp_path):
    path = saved(tmp_path, "a.txt", TEXT)
    command = ["train", *SMALL, f"data.path={path}", "run.dir=run"]
    assert gacc(*command, cwd=tmp_path).status == 0
    tokenizer_file = (tmp_path / "run/tokenizer/tokenizer.json").read_bytes()
    path.write_text(TEXT.replace("sold", "sole"))
    refused = gacc_forked(*command, "train.steps=3", cwd=tmp_path)
    assert refused.status == 2 and "fingerprint" in refused.err
    assert gacc_forked(*command, "train.steps=3", "checkpoint.allow_new_data=true", cwd=tmp_path).status == 0
    assert metrics(tmp_path / "run")[-1]["step"] == 3
    assert (tmp_path / "run/tokenizer/tokenizer.json").read_bytes() == tokenizer_file


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=[a.txt,b.txt]", "not a list"),
        ("data.tokenizer=~nobody-here/x", "neither a local folder nor a hub name"),
        ("model.pretrained=" + "x" * 300, "File name too long"),
    ],
    ids=["list", "home", "long"],
)
def test_a_name_that_is_no_path_is_one_message(tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "a", TEXT)
    result = gacc_here("prepare", "+recipe=bert", override)
    assert result.status == 2 and message in result.err
