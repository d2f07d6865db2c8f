"""The sentence encoder that docs/tasks.md prints."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from gacc.launcher.errors import InputError
from tests.cli import gacc_forked, metrics

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("row", "words"), [('{"query": "a",}', "is not one JSON object"), ("{}", "needs the texts")])
def test_a_bad_pair_is_named_by_its_line(tmp_path, row, words):
    read_pairs = runpy.run_path(ROOT / "examples/pairs/sentences.py")["read_pairs"]
    (path := tmp_path / "pairs.jsonl").write_text(f'{{"query": "a", "passage": "b"}}\n\n{row}\n')
    with pytest.raises(InputError, match=f"Line 3 of .* {words}"):
        read_pairs(path)


@pytest.mark.slow
def test_the_sentence_encoder_learns_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)
    write, train, export = (
        shlex.split(line, True)[1:] for text in blocks if "pairs" in text for line in text.splitlines()
    )
    runpy.run_path(tmp_path / write[0])
    for line in [*train, "train.steps=8", "batch.size=32", "ops.backend=torch"], export:
        result = gacc_forked(*line, cwd=tmp_path)
        assert result.status == 0 and "warning" not in result.out + result.err, result.out + result.err
    first, *_, held_out = metrics(tmp_path / "runs/pairs")
    assert held_out["eval_loss"] < first["loss"] / 2 and held_out["eval_accuracy"] > 0.25
    _, report = transformers.AutoModel.from_pretrained(tmp_path / export[-1], output_loading_info=True)
    assert not any(report.values())
