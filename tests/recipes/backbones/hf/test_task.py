import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.launcher.errors import InputError
from gacc.recipes.hf import HfTask
from tests.recipes.samples import KINDS, first_batch, load_export, their_loss, write_model, write_text

pytest.importorskip("transformers")


def make(folder, **keys):
    return HfTask({"pretrained": str(folder), **keys}, {"path": write_text(folder / "text.txt"), "seq_len": 16})


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_the_export_without_dropout(kind, tmp_path):
    theirs = write_model(tmp_path, kind)
    task = make(tmp_path, dropout=0)
    model, batch = task.model(), first_batch(task)
    assert model.training and task.objective.style == ("masked" if "bert" in kind else "causal")
    torch.testing.assert_close(task.loss(model, batch), their_loss(theirs, batch))
    usual = make(tmp_path).model()
    assert task.loss(usual, batch) != task.loss(usual, batch)
    (out := tmp_path / "out").mkdir()
    task.export({name: tensor.clone() for name, tensor in model.state_dict().items()}, out)
    torch.testing.assert_close(their_loss(load_export(out, KINDS[kind][0])[0], batch), their_loss(theirs, batch))


def test_low_precision_files_load_in_fp32(tmp_path):
    write_model(tmp_path, "llama").bfloat16().save_pretrained(tmp_path)
    assert {parameter.dtype for parameter in make(tmp_path).model().parameters()} == {torch.float32}


def test_an_outline_needs_only_the_config(tmp_path):
    write_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    task = HfTask({"pretrained": str(tmp_path)}, {"path": "absent.txt", "seq_len": 16})
    with FakeTensorMode():
        model, batch = task.outline(3)
        task.loss(model, batch).backward()
    matrices = 2 * 16 * (16 + 8 + 8 + 16 + 3 * 24) + 16 * 24
    assert task.flops_per_token(model) == 6 * matrices + 12 * 2 * 16 * 8.5


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({}, {"pretrained": None}, "model.pretrained is not set"),
        ({}, {"hidden": 64}, "model.hidden=64, but .* has 16"),
        ({"max_position_embeddings": 8}, {}, "has 8 positions"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, {}, "runs no code"),
        ({"model_type": "t5"}, {}, "neither a masked nor a causal"),
    ],
)
def test_what_cannot_be_trained_is_named(tmp_path, settings, keys, message):
    write_model(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(InputError, match=message):
        make(tmp_path, **keys).model()


def test_pickled_weights_are_refused(tmp_path):
    torch.save(write_model(tmp_path, "llama").state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="no pickled weights"):
        make(tmp_path).model()
