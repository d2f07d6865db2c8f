import json
import shutil

import pytest

from tests.cli import gacc, gacc_forked, line_recipe, metrics


@pytest.mark.slow
def test_eval_gives_the_score_of_training_on_other_ranks_and_writes_nothing(tmp_path):
    _, *recipe = line_recipe(tmp_path)
    assert gacc_forked("train", *recipe, "run.dir=run", cwd=tmp_path).status == 0
    before = sorted((path, path.stat().st_mtime_ns) for path in tmp_path.rglob("*") if "__pycache__" not in str(path))

    done = gacc("eval", "run.dir=run", "launch.nproc=3", "--json", cwd=tmp_path)
    assert done.status == 0, done.err
    trained = metrics(tmp_path / "run")[-1]["eval_loss"]
    assert json.loads(done.out) == {"step": 2, "eval_loss": pytest.approx(trained)}

    untrained = gacc_forked("eval", *recipe, cwd=tmp_path).out.split()
    assert untrained[:3] == ["step", "0", "eval_loss"]
    assert float(untrained[3]) > trained
    assert before == sorted((p, p.stat().st_mtime_ns) for p in tmp_path.rglob("*") if "__pycache__" not in str(p))


@pytest.mark.slow
def test_eval_of_a_checkpoint_that_left_its_run_writes_nothing_beside_it(tmp_path):
    (tmp_path / "text.txt").write_text("the quick fox saw a lazy dog. " * 400)
    recipe = ["+recipe=bert", "data.path=text.txt", "data.seq_len=8", "model.layers=1", "train.steps=1"]
    assert gacc_forked("train", *recipe, "run.dir=run", cwd=tmp_path).status == 0
    shutil.copytree(tmp_path / "run/checkpoints/step-1", tmp_path / "far/away/step-1")
    done = gacc_forked("eval", *recipe, "checkpoint.init_from=far/away/step-1", cwd=tmp_path)
    assert done.status == 0, done.err
    assert [path.name for path in (tmp_path / "far").iterdir()] == ["away"]
