"""Pretrained weights into gacc's own models, and Hugging Face folders out."""

import json

import pytest
import torch

from gacc.launcher.errors import InputError
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from tests.recipes import samples
from tests.recipes.samples import KINDS, edit_weights, first_batch, load_export, their_loss, write_model, write_text

pytest.importorskip("transformers")

NATIVE = {"bert": BertTask, "gpt2": GptTask}
TOKENS = torch.arange(22).view(2, 11)


def loaded(kind, folder, seq_len=16, **keys):
    return NATIVE[kind]({"pretrained": str(folder), **keys}, {"seq_len": seq_len}).model().eval()


@pytest.mark.parametrize("kind", NATIVE)
def test_logits_equal_those_of_transformers(kind, tmp_path):
    theirs = write_model(tmp_path, kind).double()
    ours = loaded(kind, tmp_path, layers=2).double()
    torch.testing.assert_close(ours(TOKENS), theirs(TOKENS).logits, rtol=0, atol=1e-10)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


@pytest.mark.parametrize("kind", NATIVE)
def test_dropout_is_that_of_the_files_unless_set(kind, tmp_path):
    write_model(tmp_path, kind)
    usual, without = loaded(kind, tmp_path).train(), loaded(kind, tmp_path, dropout=0).train()
    assert not torch.equal(usual(TOKENS), usual(TOKENS))
    assert torch.equal(without(TOKENS), usual.eval()(TOKENS))


def test_older_names_and_unused_heads(tmp_path):
    theirs = write_model(tmp_path, "bert")

    def older(weights):
        renamed = {
            n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for n, x in weights.items()
        }
        return renamed | {"cls.seq_relationship.weight": torch.ones(2, 16)}

    edit_weights(tmp_path, older)
    torch.testing.assert_close(loaded("bert", tmp_path)(TOKENS), theirs(TOKENS).logits)


def test_weights_in_several_files(tmp_path):
    theirs = write_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(loaded("gpt2", tmp_path)(TOKENS), theirs(TOKENS).logits)


def test_a_body_with_no_head_loads_with_a_warning(tmp_path, caplog):
    body = write_model(tmp_path, "bert").bert
    body.save_pretrained(tmp_path)
    assert torch.equal(loaded("bert", tmp_path).embeddings.tokens.weight, body.embeddings.word_embeddings.weight)
    assert "no weights for cls.predictions.bias" in caplog.text


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({}, {"layers": 3}, "model.layers=3, but .* has 2"),
        ({}, {"ffn": 8}, "model.ffn=8, but .* has 24"),
        ({}, {"seq_len": 33}, "32 positions"),
        ({"model_type": "llama"}, {}, r"a llama model.*\+recipe=hf"),
        ({"tie_word_embeddings": False}, {}, "tie_word_embeddings=False"),
        ({"hidden_act": "silu"}, {}, "activation is silu"),
        ({"hidden_size": "wide"}, {}, "hidden_size='wide'"),
        ({"num_hidden_layers": 3}, {}, "lack bert.encoder.layer.2"),
        ({"intermediate_size": 8}, {}, r"shape \(24, 16\).*\(8, 16\)"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, settings, keys, message):
    write_model(tmp_path, "bert")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(InputError, match=message):
        loaded("bert", tmp_path, **keys)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(tmp_path, name):
    write_model(tmp_path, "gpt2")
    (tmp_path / name).write_text("{broken")
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        loaded("gpt2", tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=name):
        loaded("gpt2", tmp_path)


@pytest.mark.parametrize(("kind", "tokenizer"), [("bert", None), ("gpt2", None), ("gpt2", "bytes")])
def test_a_new_model_exports_and_comes_back(kind, tokenizer, tmp_path):
    data = {"path": write_text(tmp_path / "text.txt"), "seq_len": 16}
    task = NATIVE[kind]({"hidden": 16}, data | {"tokenizer": tokenizer})
    model, batch, out = samples.randomised(task.model()).eval(), first_batch(task), tmp_path / "out"
    out.mkdir()
    task.export(model.state_dict(), out)
    theirs, their_tokenizer = load_export(out, KINDS[kind][0])
    torch.testing.assert_close(their_loss(theirs, batch), task.loss(model, batch))
    assert ("token_type_ids" in their_tokenizer("a", "film")) == (kind == "bert")
    row = task.dataset("train")[0].tolist()
    assert their_tokenizer((tmp_path / "text.txt").read_text())["input_ids"][:12] == row[:12]
    again = NATIVE[kind]({"pretrained": str(out)}, data)
    torch.testing.assert_close(again.loss(again.model().eval(), first_batch(again)), task.loss(model, batch))


def test_a_classifier_keeps_a_pretrained_head_only_for_the_same_labels(tmp_path):
    rows = samples.reviews(40, 0)
    data = {"path": samples.write_rows(tmp_path / "rows.jsonl", rows), "seq_len": 16}
    task = classifier({"hidden": 16}, data)
    head = (model := samples.randomised(task.model())).head
    task.export(model.state_dict(), tmp_path)
    same = classifier({"pretrained": str(tmp_path)}, data).model().head
    assert torch.equal(same.classifier.weight, head.classifier.weight)
    data["path"] = samples.write_rows(tmp_path / "other.jsonl", [row | {"label": row["label"] + "!"} for row in rows])
    other = classifier({"pretrained": str(tmp_path)}, data).model().head
    assert torch.equal(other.pooler.weight, head.pooler.weight)
    assert not torch.equal(other.classifier.weight, head.classifier.weight)
