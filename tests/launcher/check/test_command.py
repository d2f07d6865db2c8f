from pathlib import Path

import pytest

from tests.cli import gacc, gacc_forked, gacc_here, line_recipe

EXAMPLES = Path(__file__).parents[3] / "examples"

MEAN = """
import torch
from line_task import Line

class Mean(Line):
    def describe(self):
        return {"task": "[/bold] [red]"}

    def loss(self, model, batch):
        return super().loss(model, batch) / self.count(batch)
"""


@pytest.mark.slow
def test_a_cluster_config_is_checked_here_and_nothing_is_written(tmp_path):
    _, *recipe = line_recipe(tmp_path)
    done = gacc("--ranks", 2, "check", *recipe, "slurm.nodes=64", "launch.nproc=8", "run.dir=run", cwd=tmp_path)
    assert done.status == 0, done.out + done.err
    assert "ranks 512 -> 2" in done.out and "Passed: 3 update(s)" in done.out
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_fault_gives_status_1_and_text_stays_text(tmp_path):
    _, *recipe = line_recipe(tmp_path)
    (tmp_path / "mean.py").write_text(MEAN)
    done = gacc_forked("check", *recipe, "task._target_=mean.Mean", "launch.nproc=1", cwd=tmp_path)
    assert done.status == 1
    assert "FAILED. The task's `loss` is a mean" in done.out and "[/bold] [red]" in done.out


@pytest.mark.parametrize("words", [["--updates", "0"], ["--ranks", "0"], ["-m"]])
def test_bad_flags(words):
    done = gacc_here("check", "+recipe=bert", *words)
    assert done.status == 2 and words[0] in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *([f"+recipe={name}", f"sharding.stage={n}"] for n, name in enumerate(("bert", "llama", "gpt", "llama"))),
        ["+recipe=bert", "sharding.stage=3"],
        ["+recipe=gpt", "pipeline.stages=2", "model.dropout=0.3"],
        ["+recipe=bert", "device=cuda", "slurm.nodes=16", "slurm.gpus_per_node=8", "groups.hierarchical=true"],
        ["--config-dir", str(EXAMPLES / "own_task"), "+recipe=spirals"],
        ["--config-dir", str(EXAMPLES / "own_strategy"), "+recipe=own_strategies"],
    ],
    ids=lambda words: " ".join(word for word in words if "=" in word),
)
def test_the_recipes_and_examples_pass(words, tmp_path):
    done = gacc_forked("check", *words, cwd=tmp_path)
    assert done.status == 0, done.out + done.err
    assert not list(tmp_path.iterdir())
