import json

import pytest

from tests.cli import gacc, line_recipe, metrics


def test_eval_gives_the_score_of_training_on_other_ranks_and_writes_nothing(tmp_path):
    _, *recipe = line_recipe(tmp_path)
    assert gacc("train", *recipe, "run.dir=run", cwd=tmp_path).status == 0
    before = sorted((path, path.stat().st_mtime_ns) for path in tmp_path.rglob("*") if "__pycache__" not in str(path))

    done = gacc("eval", "run.dir=run", "launch.nproc=3", "--json", cwd=tmp_path)
    assert done.status == 0, done.err
    trained = metrics(tmp_path / "run")[-1]["eval_loss"]
    assert json.loads(done.out) == {"step": 2, "eval_loss": pytest.approx(trained)}

    untrained = gacc("eval", *recipe, cwd=tmp_path).out.split()
    assert untrained[:3] == ["step", "0", "eval_loss"]
    assert float(untrained[3]) > trained
    assert before == sorted((p, p.stat().st_mtime_ns) for p in tmp_path.rglob("*") if "__pycache__" not in str(p))
