"""An export gives in `transformers` the score that gacc reported, and carries what its source had."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cli import gacc_here, metrics
from tests.recipes.samples import (
    WORDS,
    edit_json,
    edit_weights,
    load_export,
    reviews,
    write_model,
    write_rows,
    write_tokenizer,
)

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(recipe, *keys, rows=None, run="run"):
    path = write_rows(Path("rows.jsonl"), rows or reviews(24, 0))
    keys = [
        "model.pretrained=model",
        f"data.path={path}",
        f"data.eval_path={path}",
        "data.seq_len=16",
        "train.steps=1",
        *keys,
    ]
    done = gacc_here("train", f"recipe={recipe}", "device=cpu", "ops.backend=torch", *keys, f"run.dir={run}")
    assert done.status == 0, done.err
    return done


def export(*flags):
    done = gacc_here("export", "run", "out", *flags)
    assert done.status == 0, done.err
    return done


def assert_same_score(rows):
    export()
    model, tokenizer = load_export("out", "AutoModelForSequenceClassification")
    logits = model(
        **tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
    ).logits
    wanted = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    reported = metrics(Path("run"))[-1]
    assert torch.nn.functional.cross_entropy(logits, wanted).item() == pytest.approx(reported["eval_loss"], abs=1e-5)
    assert (logits.argmax(-1) == wanted).double().mean().item() == pytest.approx(reported["accuracy"])
    return reported


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_an_added_special_token_that_decides_the_label(kind):
    write_model("model", kind, std=None)
    write_tokenizer("model", "[CLS]", "[SEP]", added=["[E1]", "[E2]"])
    rows = [row | {"text": f"a film [E{1 + n % 2}] " + "very " * n} for n, row in enumerate(reviews(24, 0))]
    train("classify", "train.steps=30", "optimizer.lr=1e-2", "model.dropout=0", rows=rows)
    shutil.rmtree("model")
    assert gacc_here("train", "run.dir=run", "train.steps=31").status == 0
    assert assert_same_score(rows)["accuracy"] == 1


def test_bytes_export_as_they_were_fed():
    rows = [row | {"text": f"[SEP] {row['text']}"} for row in reviews(24, 0)]
    train("classify", "model.pretrained=null", "model.hidden=16", "data.tokenizer=bytes", rows=rows)
    assert_same_score(rows)


@pytest.mark.slow
@pytest.mark.parametrize(("config_pad", "tokenizer_pad"), [(4, "[PAD]"), (None, "[PAD]"), (None, None), (7, None)])
def test_a_decoder_classifies_alike_at_any_micro_batch(config_pad, tokenizer_pad):
    write_model("model", "llama", pad_token_id=config_pad)
    write_tokenizer("model", "[CLS]", pad_token=tokenizer_pad, padding_side="left")
    for size, run in (1, "alone"), (16, "run"):
        train("classify", "model.dropout=0", f"accumulation.micro_batch={size}", run=run)
    for alone, together in zip(metrics(Path("alone")), metrics(Path("run")), strict=True):
        name = "loss" if "loss" in alone else "eval_loss"
        assert together[name] == pytest.approx(alone[name], abs=1e-5)
    assert_same_score(reviews(24, 0))


@pytest.mark.parametrize(("recipe", "kind"), [("hf", "llama"), ("gpt", "gpt2")])
def test_generation_stops_at_the_end_token_that_was_trained(recipe, kind):
    write_model("model", kind)
    edit_json(Path("model/generation_config.json"), eos_token_id=[5, 4], max_new_tokens=7)
    write_tokenizer("other", "[CLS]", eos_token="[SEP]")
    for keys, ends in ([], [5, 4]), (["data.tokenizer=other"], 3):
        shutil.rmtree("run", ignore_errors=True)
        train(recipe, *keys)
        export()
        model, _ = load_export("out", "AutoModelForCausalLM")
        assert (model.generation_config.eos_token_id, model.generation_config.max_new_tokens) == (ends, 7)
    assert (model.config.bos_token_id, model.config.eos_token_id) == (2, 3)


def test_processors_and_named_templates_are_kept_even_once_the_source_is_gone():
    write_model("model", "llama")
    templates = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    write_tokenizer("model", chat_template=templates)
    Path("model/preprocessor_config.json").write_text('{"size": 3}')
    train("hf")
    shutil.rmtree("model")
    export()
    assert load_export("out", "AutoModelForCausalLM")[1].chat_template == templates
    assert json.loads(Path("out/preprocessor_config.json").read_text()) == {"size": 3}


@pytest.mark.parametrize(
    ("recipe", "kind", "flags"), [("hf", "llama", []), ("gpt", "gpt2", []), ("gpt", "gpt2", ["--plain"])]
)
def test_dtype(recipe, kind, flags):
    write_model("model", kind)
    train(recipe)
    export(*flags)
    exact = {name: x.clone() for name, x in load_file("out/model.safetensors").items()}
    for name, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}.items():
        export("--dtype", name, *flags)
        torch.testing.assert_close(
            load_file("out/model.safetensors"), {n: x.to(dtype) for n, x in exact.items()}, rtol=0, atol=0
        )
        assert flags or load_export("out", "AutoModelForCausalLM")[0].dtype == dtype


def test_a_weight_that_fp16_cannot_hold_is_named():
    write_model("model", "gpt2")
    edit_weights(Path("model"), lambda weights: weights | {"transformer.ln_f.bias": torch.full((16,), 1e5)})
    train("gpt")
    refused = gacc_here("export", "run", "out", "--dtype", "fp16")
    assert refused.status == 2 and "cannot hold head.norm.bias" in refused.err and not Path("out").exists()


def test_a_tokenizer_of_another_family_exports_with_its_own_ids():
    write_model("model", "gpt2", vocab_size=300)
    train("gpt", "data.tokenizer=bytes")
    export()
    assert len(WORDS) < 256 and load_export("out", "AutoModelForCausalLM")[1]("a b").input_ids == list(b"a b")


def test_init_from_keeps_the_order_of_labels_and_the_grown_vocabulary():
    write_model("model", "bert")
    write_tokenizer("model", "[CLS]", "[SEP]", added=["[E1]"])
    train("classify", rows=[row | {"text": f"[E1] {row['text']}"} for row in reviews(24, 0)], run="first")
    Path("first/labels.json").write_text('["liked", "disliked"]')  # As a ClassLabel could have ordered them.
    train("classify", "checkpoint.init_from=first/checkpoints/step-1")
    assert json.loads(Path("run/labels.json").read_text()) == ["liked", "disliked"]
    others = [row | {"label": row["label"][0]} for row in reviews(24, 0)]
    assert (
        "labels liked, disliked, and the rows have d, l"
        in train("classify", "checkpoint.init_from=first", rows=others, run="b").out
    )


@pytest.mark.parametrize("count", [2, 3])
def test_a_classifier_with_unnamed_labels_keeps_its_head(count):
    write_model("model", "bert")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=count)
    theirs.save_pretrained("model")
    train("classify", "optimizer.lr=0", rows=[row | {"label": n % count} for n, row in enumerate(reviews(24, 0))])
    export()
    assert torch.equal(load_file("out/model.safetensors")["classifier.weight"], theirs.classifier.weight)
