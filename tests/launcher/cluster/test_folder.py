"""Bad input leaves no run folder behind, and never harms one that exists."""

import json
from pathlib import Path

import pytest

from tests.cli import gacc_forked, gacc_here, line_recipe, metrics
from tests.recipes.samples import reviews, write_rows

SMALL = ["train", "recipe=gpt", "device=cpu", "model.layers=1", "model.hidden=16", "data.seq_len=8", "train.steps=2"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".log"}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["run.dir=a/b/c"], ["launch.nproc=2"], ["-m", "seed=1,2"]], ids=str)
def test_no_folder_is_left(tmp_path, keys):
    done = gacc_forked(*line_recipe(tmp_path), "task.lroa=4", *keys, cwd=tmp_path)
    assert done.status == 2 and [path.name for path in tmp_path.iterdir()] == ["mine"], done.err


def test_a_users_own_folder_keeps_only_what_it_had():
    Path("mine").mkdir()
    write_rows(Path("mine/rows.jsonl"), reviews(9, 0))
    Path("bad.jsonl").write_text("{")
    before = contents("mine")
    assert gacc_here(*SMALL, "data.path=mine/rows.jsonl", "data.eval_path=bad.jsonl", "run.dir=mine").status == 2
    assert contents("mine") == before and len(list(Path("mine").iterdir())) == 1


@pytest.mark.slow
def test_a_finished_run_refuses_other_settings_and_stays_as_it_was(tmp_path):
    assert gacc_here(*SMALL, "run.dir=run").status == 0
    Path("run/modules.json").write_text(json.dumps(["its/own"]))
    before = contents("run")
    for key in "task.bias=null", "model.dropout=0.5", "checkpoint.init_from=other", "data.stride=3", "seed=1":
        done = gacc_here(*SMALL, "run.dir=run", "checkpoint.allow_new_data=true", key.replace("null", "false"))
        assert done.status == 2 and f"would change nothing: {key.partition('=')[0]}" in done.err, done.err
        assert contents("run") == before
    assert gacc_here("train", "run.dir=run", "data.workers=1", "sharding.stage=0").status == 0


def test_other_eval_data_starts_the_best_again():
    Path("eval.txt").write_text("the the the the the the the the")
    line = [*SMALL, "data.eval_path=eval.txt", "run.dir=run", "eval.every=1", "checkpoint.keep=1"]
    line += ["checkpoint.keep_best=true", "schedule=constant"]
    assert gacc_here(*line).status == 0
    Path("eval.txt").write_text("ZQ#ZQ~ZQ#ZQ~ZQ#ZQ~")
    assert "would change nothing: eval" in gacc_here(*line).err
    assert "the best score starts again" in gacc_here(*line, "train.steps=5").out
    scores = {row["step"]: row["eval_loss"] for row in metrics(Path("run")) if row["kind"] == "eval"}
    best = min((3, 4, 5), key=scores.get)
    assert scores[2] < scores[best]
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {f"step-{best}", "step-5"}


def test_an_escape_in_a_path_is_never_printed_raw():
    odd = "a\x1b[31m"
    runs = [
        gacc_here(*SMALL, f"run.dir={odd}"),
        gacc_here("export", odd, f"{odd}out"),
        gacc_here("export", f"{odd}x", "b"),
    ]
    runs += [
        gacc_here(*SMALL, f"data.path={odd}x"),
        gacc_here("submit", "recipe=gpt", f"data.path={odd}x", "--dry-run", "--no-plan"),
    ]
    for done in runs:
        assert "\x1b" not in done.out + done.err and "a\\x1b[31m" in done.out + done.err
