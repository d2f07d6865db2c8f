"""`rules-1/run` was begun by release ed3ea64, and `unbroken.jsonl` is how that release went on with it.

Its tokenizer has a first token, some rows end in the end token, and its folder has a test split and a `.jl` file.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli import gacc_here, metrics
from tests.recipes.samples import load_export

pytest.importorskip("transformers")


def test_a_run_goes_on_with_its_own_tokens(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("rules-1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    scored = json.loads(gacc_here("eval", "run.dir=run", "--json").out)
    assert scored["eval_loss"] == pytest.approx(metrics(Path("run"))[-1]["eval_loss"], rel=1e-5)
    assert gacc_here("export", "run", "untouched").status == 0
    for steps in 2, 3, 5:  # First with nothing left to do, and last from a checkpoint of this release.
        done = gacc_here("train", "run.dir=run", f"train.steps={steps}")
        assert done.status == 0, done.err
    assert "by the rules of the gacc that began this run" in done.out
    unbroken = list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines()))
    resumed = [row for row in metrics(Path("run")) if row["kind"] == "train" or row["step"] == 5]
    for ours, theirs in zip(resumed, unbroken, strict=True):
        for name in {"loss", "grad_norm", "eval_loss"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)
    assert gacc_here("export", "run", "out").status == 0
    assert load_export("out", "AutoModelForCausalLM")[1]("a film").input_ids[0] == 2
