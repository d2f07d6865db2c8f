"""gacc starts from the weights that `transformers` would, or says why not."""

import json

import pytest
import torch

from gacc.launcher.errors import InputError
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from gacc.recipes.hf import HfTask
from tests.recipes.samples import (
    WORDS,
    edit_json,
    edit_weights,
    first_batch,
    load_export,
    reviews,
    their_loss,
    write_model,
    write_rows,
    write_tokenizer,
)

transformers = pytest.importorskip("transformers")

TASKS = pytest.mark.parametrize(
    ("make", "kind"), [(HfTask, "llama"), (HfTask, "bert"), (GptTask, "gpt2"), (BertTask, "bert")]
)


def task_of(make, folder, rows=None):
    path = write_rows(folder / "rows.jsonl", rows or reviews(40, 0))
    return make({"pretrained": str(folder), "dropout": 0}, {"path": path, "seq_len": 16})


@TASKS
@pytest.mark.parametrize("wrap", ["_orig_mod.{}", "module._orig_mod.{}", "inner"])
def test_the_names_that_wrappers_leave_are_loaded(tmp_path, make, kind, wrap):
    theirs = write_model(tmp_path, kind)
    inner = {"inner": lambda name: name.replace(".0.", ".0._orig_mod.")}.get(wrap, wrap.format)
    edit_weights(tmp_path, lambda weights: {inner(name): tensor for name, tensor in weights.items()})
    task = task_of(make, tmp_path)
    torch.testing.assert_close(task.loss(task.model(), first_batch(task)), their_loss(theirs, first_batch(task)))


@pytest.mark.parametrize(
    ("make", "kind", "gone"),
    [
        (HfTask, "llama", "layers.1.mlp"),
        (HfTask, "llama", "lm_head"),
        (HfTask, "bert", "transform.dense.bias"),
        (BertTask, "bert", "transform.dense.bias"),
        (GptTask, "gpt2", "ln_f"),
        (classifier, "distilbert", "layer.0.ffn"),
    ],
)
def test_a_missing_tensor_is_an_error(tmp_path, make, kind, gone):
    write_model(tmp_path, kind)
    edit_weights(tmp_path, lambda weights: {name: x for name, x in weights.items() if gone not in name})
    with pytest.raises(InputError, match=f"its weights lack .*{gone}"):
        task_of(make, tmp_path).model()


@pytest.mark.parametrize(("make", "kind"), [(HfTask, "llama"), (GptTask, "gpt2"), (classifier, "distilbert")])
def test_a_vocabulary_raised_by_hand_is_an_error(tmp_path, make, kind):
    write_model(tmp_path, kind)
    edit_json(tmp_path / "config.json", vocab_size=30)
    with pytest.raises(InputError, match=r"has the shape \(24, 16\).*\(30, 16\)"):
        task_of(make, tmp_path).model()


@TASKS
def test_added_tokens_grow_the_embedding_and_keep_the_old_rows(tmp_path, make, kind):
    old = write_model(tmp_path, kind).get_input_embeddings().weight
    write_tokenizer(tmp_path, added=["[E1]", "[E2]"])
    assert task_of(make, tmp_path).vocab_size() == len(WORDS)  # The text has neither.
    task = task_of(make, tmp_path, [row | {"text": f"[E1] {row['text']}"} for row in reviews(40, 0)])
    model, batch = task.model(), first_batch(task)
    assert len(WORDS) in batch["tokens"]
    (out := tmp_path / "out").mkdir()
    task.export(model.state_dict(), out)
    theirs, _ = load_export(out, "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM")
    torch.testing.assert_close(theirs.get_input_embeddings().weight, torch.cat([old, old.mean(0).expand(2, -1)]))
    torch.testing.assert_close(their_loss(theirs, batch), task.loss(model, batch))


@TASKS
def test_stored_layers_that_the_config_leaves_out_are_pointed_out(tmp_path, make, kind, caplog):
    write_model(tmp_path, kind)
    task_of(make, tmp_path).model()
    assert "no place for" not in caplog.text
    edit_json(tmp_path / "config.json", **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 1})
    task_of(make, tmp_path).model()
    assert "no place for" in caplog.text


def test_a_head_that_is_stored_untied_stays_untied(tmp_path):
    theirs = write_model(tmp_path, "gpt2", tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"lm_head.weight differs.*\+recipe=hf"):
        task_of(GptTask, tmp_path).model()
    task = task_of(HfTask, tmp_path)
    (out := tmp_path / "out").mkdir()
    task.export(task.model().state_dict(), out)
    assert torch.equal(load_export(out, "AutoModelForCausalLM")[0].lm_head.weight, theirs.lm_head.weight)


def test_quantised_weights_are_not_taken_for_floats(tmp_path):
    write_model(tmp_path, "gpt2")
    edit_weights(
        tmp_path, lambda weights: {name: x.to(torch.int8) if "c_fc" in name else x for name, x in weights.items()}
    )
    with pytest.raises(InputError, match="quantised"):
        task_of(GptTask, tmp_path).model()


def test_each_dropout_rate_of_the_files_is_used_and_exported(tmp_path):
    write_model(tmp_path, "gpt2", attn_pdrop=0.0, embd_pdrop=0.2, resid_pdrop=0.3)
    task = GptTask({"pretrained": str(tmp_path)}, {"seq_len": 16})
    model = task.model()
    assert (model.blocks[0].attention.dropout, model.embeddings.dropout.p, model.blocks[0].dropout.p) == (0, 0.2, 0.3)
    task.export(model.state_dict(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert [config[f"{name}_pdrop"] for name in ("attn", "embd", "resid")] == [0, 0.2, 0.3]
