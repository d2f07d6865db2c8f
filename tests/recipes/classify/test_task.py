"""Each objective, on both kinds of model, against `transformers` on the export."""

import json
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.launcher.errors import InputError
from gacc.launcher.task.abilities import HasMetrics, supports
from gacc.recipes.classify import classifier
from tests.cli import gacc_here, metrics
from tests.launcher.checkpoint.runs import go_each
from tests.recipes import tiny
from tests.recipes.classify.rows import OBJECTIVES, pairs, their_scores
from tests.recipes.samples import first_batch, load_export, randomised, write_model, write_rows, write_tokenizer

transformers = pytest.importorskip("transformers")
AUTO = "AutoModelForSequenceClassification"
PAIRED = {"path": "train.jsonl", "eval_path": "eval.jsonl", "pair_field": "other", "seq_len": 16}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logits(task, model, batch):
    return task.backbone.outputs(model, batch).logits()


def write_pairs(objective, folder=Path()):
    write_rows(folder / "train.jsonl", pairs(objective, 40))
    write_rows(folder / "eval.jsonl", held_out := pairs(objective, 23, seed=1))
    return held_out


def write_kind(kind, folder="model", std=0.3):
    if kind in ("bert", "distilbert", "gpt2"):
        write_model(folder, kind, std, initializer_range=0.3)
    else:
        tiny.write(folder, kind, getattr(transformers, AUTO), "classifier")
        write_tokenizer(folder, "[CLS]", "[SEP]")


def in_transformers(folder, objective, rows, fields=("text", "other")):
    """The exported model's output on the rows, and their labels."""
    model, tokenizer = load_export(folder, AUTO)
    places, labels = model.config.label2id, [row["label"] for row in rows]
    if objective == "single_label":
        labels = [places[label] for label in labels]
    elif objective == "multi_label":
        labels = [[float(name in label) for name in sorted(places, key=places.get)] for label in labels]
    texts = [[row[field] for row in rows] for field in fields]
    inputs, labels = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt"), torch.tensor(labels)
    with torch.no_grad():
        return model(**inputs, labels=labels), labels


@pytest.mark.parametrize(
    ("kind", "objective", "pair_field", "has_types"),
    [
        *(("bert", objective, "other", True) for objective in OBJECTIVES),
        ("bert", "regression", None, False),
        ("electra", "regression", "other", True),
        ("distilbert", "multi_label", None, False),
        ("distilbert", "single_label", "other", False),
        ("gpt2", "multi_label", "other", False),
    ],
)
def test_the_export_gives_the_same_logits_and_loss(kind, objective, pair_field, has_types):
    rows = write_pairs(objective)
    write_kind(kind)
    task = classifier({"pretrained": "model"}, PAIRED | {"pair_field": pair_field}, objective=objective)
    model, batch = randomised(task.model()).eval(), first_batch(task, len(rows), "eval")
    assert ("types" in batch) == has_types
    Path("out").mkdir()
    task.export(model.state_dict(), Path("out"))
    theirs, _ = in_transformers("out", objective, rows, ["text", "other"][: 2 if pair_field else 1])
    torch.testing.assert_close(logits(task, model, batch), theirs.logits)
    torch.testing.assert_close(task.loss(model, batch) / task.count(batch), theirs.loss)
    config = json.loads(Path("out/config.json").read_text())
    assert config["problem_type"].removesuffix("_classification") == objective
    names = {"single_label": "both neither one", "multi_label": "first same second", "regression": "label"}
    assert list(config["id2label"].values()) == names[objective].split()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_stages_and_the_outline_match_the_task(objective):
    write_pairs(objective)
    task = classifier({"hidden": 16, "dropout": 0.0}, PAIRED, objective=objective)
    with FakeTensorMode():
        blank, made_up = task.outline(4)
        task.loss(blank, made_up).backward()
    model, batch = randomised(task.model()), first_batch(task)
    assert {k: (x.dtype, x.dim()) for k, x in made_up.items()} == {
        k: (x.dtype, x.dim()) for k, x in batch.items() if k != "non_pad_indices"
    }
    assert logits(task, task.outline(4)[0], batch).shape == logits(task, model, batch).shape
    first, last = task.stages(model, 2)
    hidden = first(None, batch)
    assert torch.equal(last(hidden, batch), task.loss(model, batch))
    torch.testing.assert_close(last.predict(hidden, batch), task.predict(model, batch))
    if supports(task, HasMetrics):
        assert last.metrics(hidden, batch) == task.metrics(model, batch)
    assert list(task.metrics(model, batch)) == ["accuracy"] * (objective == "single_label")


def test_regression_keeps_any_pretrained_head_with_one_output(caplog):
    write_pairs("regression")
    write_model("model", "bert")
    for outputs, folder in (1, "one"), (2, "two"):
        (theirs := getattr(transformers, AUTO).from_pretrained("model", num_labels=outputs)).save_pretrained(folder)
        write_tokenizer(folder, "[CLS]", "[SEP]")
        ours = classifier({"pretrained": folder}, PAIRED, objective="regression").model().head.classifier
        assert torch.equal(ours.weight[0], theirs.classifier.weight[0]) == (outputs == 1)
        assert ("has a classifier for the labels" in caplog.text) == (outputs == 2)


@pytest.mark.parametrize("objective", ["multilabel", 3, ["regression"]])
def test_an_unknown_objective_is_refused(objective):
    with pytest.raises(InputError, match=r"task\.objective cannot be .* single_label, multi_label, regression"):
        classifier({}, {}, objective=objective)


def test_a_resume_keeps_the_objective_and_the_pairs():
    write_rows(Path("a.jsonl"), [row | {"label": n % 2, "third": "a"} for n, row in enumerate(pairs("regression", 24))])
    start = ["+recipe=classify", "model.pretrained=null", "model.hidden=16", "data.path=a.jsonl", "data.seq_len=16"]
    start += ["data.pair_field=other", "task.objective=multi_label", "device=cpu", "ops.backend=torch"]
    assert gacc_here("train", *start, "train.steps=1", "run.dir=run").status == 0
    for change, message in {
        "task.objective=single_label": "task.objective=multi_label, not single_label",
        "data.pair_field=null": "data.pair_field=other, not null",
        "data.pair_field=third": "The data or its order is not that of",
    }.items():
        done = gacc_here("train", "run.dir=run", "train.steps=2", change)
        assert done.status == 2 and message in " ".join(done.err.split())
    assert gacc_here("train", "run.dir=run", "train.steps=2").status == 0
    assert {"eval_f1", "eval_micro_f1", "eval_exact_match"} < metrics(Path("run"))[-1].keys()


def assert_scored_as_by_the_references(tmp_path, ranks, cases):
    """Trains each case on the ranks and alone, and scores its export in `transformers`."""
    runs, held_out = [], []
    for number, (kind, objective, keys) in enumerate(cases):
        write_kind(kind, folder := tmp_path / str(number), std=None)
        held_out.append(write_pairs(objective, folder))
        data = PAIRED | {key: str(folder / PAIRED[key]) for key in ("path", "eval_path")}
        task = {"task._target_": "gacc.recipes.classify.classifier", "task.objective": objective, "task.data": data}
        task |= {"task.model": {"pretrained": str(folder), "dropout": 0}}
        task |= {"optimizer.lr": 0.01, "optimizer.eps": 1e-4, "train.steps": 10, "batch.size": 20}
        runs.append((folder, task | {key: value for key, value in keys.items() if key.startswith("lora")}, keys))
    together = go_each(ranks, [(folder / "run", task | keys) for folder, task, keys in runs])
    alone = go_each(1, [(folder / "alone", task) for folder, task, _ in runs])
    assert not [outcome for outcome in together + alone if isinstance(outcome, Exception)]
    for (folder, *_), (_, objective, _), rows in zip(runs, cases, held_out, strict=True):
        *updates, scores = metrics(folder / "run")
        for ours, theirs in zip(updates, metrics(folder / "alone"), strict=False):
            assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-4)
        assert gacc_here("export", folder / "run", folder / "out").status == 0
        output, labels = in_transformers(folder / "out", objective, rows)
        guesses = {"single_label": output.logits.argmax(-1), "multi_label": output.logits > 0}
        predictions = guesses.get(objective, output.logits[:, 0])
        assert len(predictions.unique(dim=0)) > 1
        expected = their_scores(objective, predictions, labels) | {"loss": output.loss.item()}
        assert {name: scores[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_three_ranks_at_every_stage_score_as_scikit_learn_and_scipy(tmp_path):
    cases = [
        ("bert", "single_label", {"sharding.stage": 0}),
        ("bert", "multi_label", {"sharding.stage": 2}),
        ("bert", "regression", {"sharding.stage": 3, "accumulation.micro_batch": 4, "lora.rank": 2}),
        ("electra", "multi_label", {"sharding.stage": 1}),
        ("gpt2", "regression", {"sharding.stage": 3, "lora.rank": 2}),
    ]
    assert_scored_as_by_the_references(tmp_path, 3, cases)


@pytest.mark.slow
def test_a_pipeline_scores_as_scikit_learn_and_scipy(tmp_path):
    keys = {"pipeline.stages": 2, "accumulation.steps": 2}
    assert_scored_as_by_the_references(tmp_path, 2, [("bert", objective, keys) for objective in OBJECTIVES])
