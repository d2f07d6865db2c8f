"""`rules-1/run` was begun by release ed3ea64, and `unbroken.jsonl` is how that release went on with it.

Its tokenizer has a first token, some rows end in the end token, and its folder has a test split and a `.jl` file.

`rules-2` is the same from release 92f0438. It has copies of its held-out rows, one source's `eval_path` in the other's
folder, and the recipe's warm-up of 30 in 5 updates.

`rules-2-chat` is a run on conversations from that release. A new run would change or refuse each of its rows.
"""

import json
import shutil
from pathlib import Path

import pytest

from gacc.launcher.io import run_files
from tests.cli import gacc_here, metrics
from tests.recipes.data.corpora import corpus, saved
from tests.recipes.samples import load_export

pytest.importorskip("transformers")


def assert_unbroken(rows):
    unbroken = list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines()))
    for ours, theirs in zip(rows, unbroken, strict=True):
        for name in {"loss", "grad_norm", "lr", "eval_loss", "eval_loss/a", "eval_loss/b"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)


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
    assert_unbroken([row for row in metrics(Path("run")) if row["kind"] == "train" or row["step"] == 5])
    assert gacc_here("export", "run", "out").status == 0
    assert load_export("out", "AutoModelForCausalLM")[1]("a film").input_ids[0] == 2


def test_a_run_on_conversations_goes_on_with_its_own_tokens(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("rules-2-chat"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    refused = gacc_here("train", "run.dir=run", "data.template_args.enable_thinking=false")
    assert refused.status == 2 and "data.template_args" in refused.err
    for steps in 3, 5:
        done = gacc_here("train", "run.dir=run", f"train.steps={steps}")
        assert done.status == 0, done.err
    assert "by the rules of the gacc that began this run" in done.out
    assert_unbroken([row for row in metrics(Path("run")) if row["kind"] == "train" or row["step"] != 3])
    assert gacc_here("export", "run", "out").status == 0
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [1, 3]
    model, tokenizer = load_export("out", "AutoModelForCausalLM")
    turns = [{"role": "system", "content": "sing"}, {"role": "user", "content": "red fox"}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    new = [id for id in model.generate(asked, max_new_tokens=4)[0, asked.size(1) :].tolist() if id not in (1, 3)]
    done = gacc_here("generate", "run", "--system=sing", "--prompt=red fox", "--max-new-tokens=4", "--json")
    assert json.loads(done.out)["text"] == tokenizer.decode(new)


BEGUN_WITH = "+recipe=llama model.layers=1 model.hidden=8 model.heads=2 model.kv_heads=1 model.ffn=8 data.seq_len=8"
BEGUN_WITH += " batch.size=4 train.steps=5 eval.every=2"
BEGUN_WITH += " data.mix={a:{path:data/a},b:{path:data/b.jsonl,eval_path:data/a/scored.jsonl}}"


@pytest.mark.parametrize("line", ["", BEGUN_WITH], ids=["by its folder", "by its first command"])
def test_a_run_goes_on_with_its_own_held_out_rows_and_schedule(tmp_path, monkeypatch, line):
    shutil.copytree(Path(__file__).with_name("rules-2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    branch = gacc_here("train", *line.split(), "checkpoint.branch_from=run", "run.dir=branch")
    done = gacc_here("train", *line.split(), "run.dir=run")
    assert (branch.status, done.status) == (0, 0), branch.err + done.err
    assert_unbroken(metrics(Path("run")))
    assert_unbroken(metrics(Path("run"))[:3] + metrics(Path("branch")))
    assert "in data.mix.b.eval_path" not in done.out
    anew = gacc_here("prepare", *BEGUN_WITH.split()).out  # With the cache that the run has just filled.
    assert "scored.jsonl (in data.mix.b.eval_path)" in anew and "with no copy in training" in anew


@pytest.mark.parametrize(
    ("path", "other_has_weights", "read"),
    [
        ("**/*.txt", True, "book.txt, other/pretrained/source.txt"),
        (".", False, "book.txt, other/config.yaml, other/metrics.jsonl, run/config.yaml"),
        (".", True, "book.txt"),
    ],
    ids=["a glob", "a folder", "a folder that no release could have read"],
)
def test_a_run_goes_on_reading_the_run_folders_that_it_took_for_data(tmp_path, path, other_has_weights, read):
    released = Path(__file__).with_name("rules-2") / "run"
    shutil.copytree(released, tmp_path / "run")
    saved(tmp_path, "run/pretrained/source.txt", "written after the data was read")
    later = () if other_has_weights else ("checkpoints", "tokenizer")
    shutil.copytree(released, tmp_path / "other", ignore=shutil.ignore_patterns(*later))
    if other_has_weights:
        saved(tmp_path, "other/pretrained/source.txt", "some/model")
    saved(tmp_path, "book.txt", "a line of the book\n" * 20)

    def opened(run_dir):
        return corpus(tmp_path / path, run_dir=run_dir, format="text")

    assert opened(None).describe()["read"] == "book.txt, as text"
    first = opened(tmp_path / "run")
    assert first.describe()["read"] == f"{read}, as text"
    run_files.begin(tmp_path / "run")  # As a resume does, which then writes the config anew.
    saved(tmp_path, "run/config.yaml", (released / "config.yaml").read_text() + "# Changed.\n")
    assert opened(tmp_path / "run").fingerprint() == first.fingerprint()


@pytest.mark.slow
def test_a_branch_inside_the_data_has_its_trunks_tokens(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("rules-2"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    done = gacc_here("train", "checkpoint.branch_from=run", "run.dir=data/a/branch")
    assert done.status == 0, done.err
    assert_unbroken(metrics(Path("run"))[:3] + metrics(Path("data/a/branch")))
