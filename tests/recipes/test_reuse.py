"""A run's weights, used again: they keep their tokenizer, their heads and their labels."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cli import gacc_here, metrics
from tests.recipes.samples import reviews, write_model, write_rows, write_text

SMALL = ["recipe=bert", "device=cpu", "ops.backend=torch", "model.layers=1", "model.hidden=16", "batch.size=4"]


@pytest.fixture
def first(tmp_path, monkeypatch):
    """A run on `a.txt`. `b.txt` has other letters, so its tokenizer has as many entries and other ones."""
    monkeypatch.chdir(tmp_path)
    write_text(Path("a.txt"))
    Path("b.txt").write_text(Path("a.txt").read_text().replace("e", "z"))
    done = gacc_here("train", *SMALL, "data.path=a.txt", "train.steps=2", "checkpoint.every=1", "run.dir=first")
    assert done.status == 0, done.err
    return tmp_path / "first"


def test_init_from_refuses_another_tokenizer_and_says_how_to_take_the_runs(first):
    command = ["train", *SMALL, "data.path=b.txt", "train.steps=1", "checkpoint.init_from=first", "run.dir=second"]
    refused = gacc_here(*command)
    assert refused.status == 2 and f"Set data.tokenizer={first}." in refused.err
    assert gacc_here(*command, f"data.tokenizer={first}").status == 0
    assert Path("second/tokenizer/tokenizer.json").read_text() == (first / "tokenizer/tokenizer.json").read_text()


def test_a_resume_refuses_other_heads_and_points_out_an_idle_init_from(first):
    refused = gacc_here("train", "run.dir=first", "train.steps=3", "model.heads=4")
    assert refused.status == 2 and "are for model.heads=2, not 4" in refused.err
    assert gacc_here("train", "run.dir=first", "train.steps=3", "checkpoint.init_from=other").status == 0
    assert "own, whatever checkpoint.init_from is" in (first / "logs/rank-0.log").read_text()


def test_a_checkpoint_exports_by_any_path_and_never_with_another_tokenizer(first, tmp_path, monkeypatch):
    shutil.copytree(first / "checkpoints/step-2", "far/away/step-2")
    Path("best").symlink_to(first / "checkpoints/step-2")
    Path("b.txt").replace("a.txt")
    refused = gacc_here("export", "far/away/step-2", "out")
    assert refused.status == 2 and "another tokenizer" in refused.err and not Path("out").exists()

    assert gacc_here("export", "best", "out").status == 0
    monkeypatch.chdir(first / "checkpoints")
    assert gacc_here("export", "step-2", tmp_path / "out").status == 0
    assert (tmp_path / "out/tokenizer.json").read_text() == (first / "tokenizer/tokenizer.json").read_text()


@pytest.mark.parametrize("flags", [[], ["--plain"]])
def test_exported_weights_follow_the_umask(first, flags):
    before = os.umask(0o027)
    try:
        assert gacc_here("export", first, "out", *flags).status == 0
    finally:
        os.umask(before)
    assert Path("out/model.safetensors").stat().st_mode & 0o777 == 0o640


def test_eval_takes_one_checkpoint_and_says_what_it_leaves_out(first, monkeypatch):
    assert json.loads(gacc_here("eval", "run.dir=first/checkpoints/step-1", "--json").out)["step"] == 1
    assert "only the held-out share" in gacc_here("eval", "run.dir=first", "data.path=b.txt").err
    assert gacc_here("eval", "run.dir=first", "checkpoint.init_from=first/checkpoints/step-1").status == 2
    monkeypatch.chdir(first / "checkpoints")
    assert gacc_here("eval", "run.dir=step-1", f"data.path={first.parent / 'a.txt'}").status == 0
    assert sorted(path.name for path in Path().iterdir()) == ["step-1", "step-2"]


def test_prepare_starts_from_a_saved_config(first):
    done = gacc_here("prepare", "--from", first / "config.yaml")
    assert done.status == 0 and "a.txt" in done.out


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_pretrained_classifier_keeps_the_order_of_its_labels(kind, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    write_model("encoder", kind, std=None)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "encoder", id2label={0: "liked", 1: "disliked"}
    )
    model.classifier.weight.data.zero_()
    model.classifier.bias.data.copy_(model.classifier.bias.new_tensor([3, 0]))  # It always says "liked".
    model.save_pretrained("encoder")
    rows = reviews(8, 0)
    keys = ["recipe=classify", "model.pretrained=encoder", "device=cpu", "ops.backend=torch", "data.seq_len=16"]
    keys += [f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}", "train.steps=1", "optimizer.lr=1e-9"]
    done = gacc_here("train", *keys, f"data.eval_path={write_rows(tmp_path / 'b.jsonl', rows[::2])}", "run.dir=run")
    assert done.status == 0, done.err
    assert metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(0.04859, abs=1e-4)

    write_rows(tmp_path / "a.jsonl", [row | {"label": row["label"][0]} for row in rows])
    assert gacc_here("train", *keys, "run.dir=other").status == 0
    assert "labels liked, disliked, and the rows have d, l" in Path("other/logs/rank-0.log").read_text()


def test_a_run_folder_is_not_a_pretrained_model(first):
    for command in ("prepare", "train"):
        refused = gacc_here(command, "recipe=bert", "device=cpu", "model.pretrained=first")
        assert refused.status == 2 and "Use checkpoint.init_from" in refused.err
