"""The shipped recipe and the own-task example, through the command."""

import re
from pathlib import Path

import pytest

from tests.cli import gacc_forked, metrics

EXAMPLE = Path(__file__).parents[2] / "examples/own_task"


def train(folder, *args):
    result = gacc_forked("train", *args, "device=cpu", f"run.dir={folder}", cwd=folder.parent)
    assert result.status == 0, result.err
    return result.out, metrics(folder)


@pytest.mark.slow
def test_bert_has_the_same_curve_on_two_ranks_with_accumulation(tmp_path):
    short = ["+recipe=bert", "model.dropout=0", "train.steps=6", "batch.size=13", "schedule.warmup_steps=0"]
    short += [f"data.path={EXAMPLE.parents[1] / 'README.md'}"]
    _, one = train(tmp_path / "one", *short)
    _, two = train(tmp_path / "two", *short, "launch.nproc=2", "accumulation.steps=4")
    assert [row["kind"] for row in one] == ["train"] * 6 + ["eval"]
    for ours, theirs in zip(one, two, strict=True):
        for name in ("loss", "grad_norm", "terms") if ours["kind"] == "train" else ("eval_loss",):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.slow
def test_the_own_task_example_learns(tmp_path):
    _, rows = train(tmp_path / "run", "--config-dir", EXAMPLE, "+recipe=spirals")
    assert rows[-1]["accuracy"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("line", ["+recipe=bert", "+recipe=gpt train.steps=150", "+recipe=llama"])
def test_a_quick_start_beats_guessing_by_token_frequency(tmp_path, line):
    out, rows = train(tmp_path / "run", *line.split())
    baseline = float(re.search(r"token frequency gives eval_loss (\S+)", out)[1])
    assert rows[-1]["eval_loss"] < baseline - 0.25
