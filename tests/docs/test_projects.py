"""The commands and the callback that docs/projects.md prints."""

import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.cli import gacc_forked, metrics

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/projects.md").read_text()


def block(language, holding=""):
    return next(text for text in re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) if holding in text)


@pytest.mark.slow
def test_the_image_classifier_runs_as_printed(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in block("sh").splitlines():
        result = gacc_forked(*shlex.split(line)[1:], cwd=tmp_path)
        assert result.status == 0 and "warning" not in result.out + result.err, result.out + result.err
    assert "ema.decay" in result.out and result.out.count("stopped early") == 2
    evaluations = [row for row in metrics(tmp_path / "runs/shapes") if row["kind"] == "eval"]
    assert evaluations[-1]["step"] < 2500 and evaluations[-4]["eval_ema_auc"] > 0.99 and "gap" in evaluations[-1]
    assert len(load_file(tmp_path / "shapes/model.safetensors")) == 11


@pytest.mark.slow
def test_the_callback_stops_a_run_as_printed(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "mine.py").write_text(block("python", "class Budget"))
    (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\ndefaults: [spirals, _self_]\n{block('yaml')}")
    line = ["-cd", ".", "-cd", ROOT / "examples/own_task", "+recipe=mine", "callbacks.budget.tokens=70", "run.dir=run"]
    result = gacc_forked("train", *line, cwd=tmp_path)
    assert result.status == 0 and "callbacks.budget: the budget is spent" in result.out, result.err
    assert [row["left"] for row in metrics(tmp_path / "run") if "left" in row] == [38, 6, -26]
