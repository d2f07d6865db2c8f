"""From `model.pretrained`, through training, to a folder that `transformers` loads."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch

from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.data import order
from gacc.recipes.bert import BertTask
from gacc.recipes.gpt import GptTask
from tests import ranks
from tests.cli import gacc_forked, gacc_here, metrics, read_config
from tests.recipes.samples import first_batch, load_export, reviews, their_loss, write_model, write_rows, write_text

transformers = pytest.importorskip("transformers")

HUB = [
    ("bert", BertTask, "google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    ("gpt", GptTask, "distilbert/distilgpt2", "AutoModelForCausalLM"),
]


def succeed(result):
    assert result.status == 0, result.err


@pytest.mark.slow
def test_a_llama_trains_alike_on_one_rank_and_at_stages_1_and_3(tmp_path):
    write_model(tmp_path, "llama", std=None)
    keys = {
        "task._target_": "gacc.recipes.hf.HfTask",
        "task.model": {"pretrained": str(tmp_path), "dropout": 0},
        "task.data": {"path": write_text(tmp_path / "text.txt"), "seq_len": 16},
        "optimizer.lr": 0.01,
        "train.steps": 6,
    }
    task = make_task(ranks.configure(keys))
    model, rows = task.model(), task.dataset("train")
    first = task.loss(model, batch := task.collate([rows[index] for index in range(7)], [0] * 7)) / task.count(batch)
    first.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    stages = [{"sharding.stage": 1}, {"sharding.stage": 3, "activation_checkpointing": True}]
    one, three = ranks.train_each(2, [keys | stage for stage in stages])
    assert (one.column("loss")[0], one.column("grad_norm")[0]) == pytest.approx((first.item(), norm.item()), rel=1e-4)
    assert one.column("loss")[-1] < first - 0.1
    for name in ("loss", "grad_norm"):
        assert three.column(name) == pytest.approx(one.column(name), rel=1e-4)
    assert three.warnings == []


def classify_and_export(tmp_path, pretrained, *overrides, gone=(), rows=96):
    """Trains, removes the rows and whatever is in `gone`, exports, and classifies in `transformers`."""
    held_out, run, out = reviews(16, 1), tmp_path / "run", tmp_path / "out"
    paths = write_rows(tmp_path / "train.jsonl", reviews(rows, 0)), write_rows(tmp_path / "eval.jsonl", held_out)
    keys = [f"model.pretrained={pretrained}", f"data.path={paths[0]}", f"data.eval_path={paths[1]}", "data.seq_len=16"]
    keys.append("ops.backend=torch")
    succeed(gacc_here("train", "recipe=classify", *keys, "device=cpu", f"run.dir={run}", *overrides))
    assert metrics(run)[-1]["accuracy"] == 1
    for path in paths:
        Path(path).unlink()
    for folder in gone:
        shutil.rmtree(folder)
    succeed(gacc_here("export", run, out))
    model, tokenizer = load_export(out, "AutoModelForSequenceClassification")
    logits = model(**tokenizer([row["text"] for row in held_out], padding=True, return_tensors="pt")).logits
    assert [model.config.id2label[index] for index in logits.argmax(-1).tolist()] == [row["label"] for row in held_out]
    wanted = torch.tensor([model.config.label2id[row["label"]] for row in held_out])
    loss = torch.nn.functional.cross_entropy(logits, wanted).item()
    assert loss == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_classify_learns_and_exports_once_its_sources_are_gone(kind, tmp_path):
    write_model(folder := tmp_path / "model", kind, std=None)
    classify_and_export(
        tmp_path, folder, "optimizer.lr=5e-3", "train.steps=100", "model.dropout=0", gone=[folder], rows=240
    )


def test_a_run_resumes_once_its_pretrained_folder_is_gone(tmp_path):
    write_model(folder := tmp_path / "model", "gpt2")
    keys = ["recipe=gpt", f"model.pretrained={folder}", f"data.path={write_text(tmp_path / 'text.txt')}"]
    keys += ["data.seq_len=16", "device=cpu", "schedule=constant"]
    succeed(gacc_here("train", *keys, "train.steps=4", f"run.dir={tmp_path / 'whole'}"))
    succeed(gacc_here("train", *keys, "train.steps=2", f"run.dir={tmp_path / 'broken'}"))
    shutil.rmtree(folder)
    succeed(gacc_here("train", "train.steps=4", f"run.dir={tmp_path / 'broken'}"))
    assert metrics(tmp_path / "broken")[-1]["eval_loss"] == metrics(tmp_path / "whole")[-1]["eval_loss"]


@pytest.mark.slow
def test_classify_fine_tunes_a_hub_encoder(tmp_path):
    classify_and_export(tmp_path, "sentence-transformers/all-MiniLM-L6-v2", "optimizer.lr=2e-4", "train.epochs=4")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "native", "name", "auto"), HUB)
def test_a_hub_model_goes_in_and_comes_out(recipe, native, name, auto, tmp_path):
    text, run, out = write_text(tmp_path / "text.txt"), tmp_path / "run", tmp_path / "out"
    task = native({"pretrained": name}, {"path": text, "seq_len": 32})
    tokens = first_batch(task)["tokens"]
    with torch.no_grad():
        theirs, report = getattr(transformers, auto).from_pretrained(name, output_loading_info=True)
        before = theirs(tokens).logits
        torch.testing.assert_close(task.model().eval()(tokens), before, rtol=0, atol=1e-4)

    keys = [f"recipe={recipe}", f"model.pretrained={name}", f"data.path={text}", "data.seq_len=32", "batch.size=4"]
    keys += ["train.steps=3", "optimizer.lr=1e-4", "schedule.min_lr=0", "schedule.warmup_steps=0", "ops.backend=torch"]
    keys += ["device=cpu", "launch.nproc=2", "sharding.stage=2"]
    succeed(gacc_forked("train", *keys, f"run.dir={run}", cwd=tmp_path))
    succeed(gacc_here("export", run, out))
    model, again = getattr(transformers, auto).from_pretrained(out, output_loading_info=True)
    assert again == report  # BERT's files also hold a pooler, which this class has no place for.
    assert (out / "README.md").is_file()
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    pair = "A Fine film.", "Quite so."
    assert tokenizer(*pair) == transformers.AutoTokenizer.from_pretrained(name)(*pair)
    config = read_config(run / "config.yaml")
    rows = task.dataset("eval")
    indices, seeds = order.draw(config.seed, len(rows), False, 0, len(rows))
    batch = task.collate([rows[index] for index in indices], seeds)
    with torch.no_grad():
        assert not torch.allclose(model(tokens).logits, before, atol=1e-2)
        loss = their_loss(model, batch).item() / task.count(batch)
    assert loss == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)


def skip_unless_served(name):
    """A mirror of the hub may lack a model. Its own client asks, so that a fault in gacc's fetching still fails."""
    try:
        huggingface_hub.list_repo_files(name, revision=huggingface_hub.model_info(name).sha)
    except huggingface_hub.errors.HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"the hub answers HTTP {error.response.status_code} for {name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optional"), [("distilbert/distilgpt2", False), ("HuggingFaceTB/SmolLM2-135M-Instruct", True)]
)
def test_a_hub_decoder_exports_with_the_score_that_gacc_reported(name, optional, tmp_path):
    """The reference takes its ids from the export's tokenizer, and its loss from the model's own."""
    if optional:
        skip_unless_served(name)
    rows, run, out = reviews(12, 1), tmp_path / "run", tmp_path / "out"
    keys = ["recipe=hf", f"model.pretrained={name}", "data.seq_len=16", "batch.size=2"]
    keys += [f"data.path={write_rows(tmp_path / 'a.jsonl', reviews(20, 0))}", "train.steps=2", "ops.backend=torch"]
    keys += [f"data.eval_path={write_rows(tmp_path / 'b.jsonl', rows)}", "optimizer=sgd", "optimizer.lr=0.1"]
    succeed(gacc_here("train", *keys, "device=cpu", f"run.dir={run}"))
    succeed(gacc_here("export", run, out))
    model, tokenizer = load_export(out, "AutoModelForCausalLM")
    ids = torch.tensor([id for row in rows for id in (*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id)][:-1])
    windows = ids.unfold(0, 17, 16)
    assert model(windows, labels=windows).loss.item() == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)
