from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")

from gacc.launcher.errors import InputError
from gacc.launcher.model import meta
from gacc.recipes.backbones.hf import trials
from gacc.recipes.backbones.hf.library import Library
from gacc.recipes.backbones.hf.traced import Untraceable
from gacc.recipes.classify import classifier
from gacc.recipes.hf import HfTask
from tests.recipes.backbones.hf.models import auto_of, task_of, write
from tests.recipes.samples import edit_json, reviews, write_model, write_rows
from tests.sweep import filled_by_slices, unequal


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_verify_tells_a_model_that_sees_later_tokens_in_low_precision(tmp_path, dtype):
    def verify(kind, **keys):
        write(folder := tmp_path / kind, kind)
        task = task_of(folder, **keys)
        model = filled_by_slices(task)
        with torch.autocast("cpu", dtype):
            task.verify(model)

    verify("mixtral")
    with pytest.raises(InputError, match="lets a token see later ones"):
        verify("xlnet", init="random")


def test_a_trial_leaves_the_weights_of_rwkv_as_they_are(tmp_path):
    write(tmp_path, "rwkv")
    edit_json(tmp_path / "config.json", rescale_every=1)
    task = task_of(tmp_path)
    task.verify(model := filled_by_slices(task))
    assert not unequal(model.state_dict(), auto_of("rwkv").from_pretrained(tmp_path).state_dict())


def test_only_experts_may_round_differently(tmp_path):
    rows = torch.arange(16).view(2, 8)

    def logits(batch):
        return (batch["tokens"] + 0.02 * batch["tokens"][:, -1:])[..., None]

    for kind, is_refused in ("llama", True), ("mixtral", False):
        write(folder := tmp_path / kind, kind)
        with meta.deferring():
            model = task_of(folder).model()
        assert trials.sees_later_tokens(logits, rows, trials.rounding(model, torch.bfloat16)) == is_refused
        assert trials.sees_later_tokens(logits, rows, trials.rounding(model, torch.float32))


def test_a_trial_that_fails_on_the_cpu_is_made_again_on_the_device_or_ends_the_run(tmp_path, monkeypatch):
    write_model(tmp_path, "gpt2")
    keys = {"pretrained": str(tmp_path)}, {"path": write_rows(tmp_path / "a.jsonl", reviews(9, 0)), "seq_len": 8}
    task = HfTask(*keys)
    monkeypatch.setattr(Library, "defer", mock.Mock(side_effect=Untraceable("it is built whole")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(trials, "undisturbed", trial := mock.Mock(side_effect=RuntimeError("no kernel")))
    with meta.deferring():
        model = task.model()
    assert trial.call_count == 1
    with pytest.raises(InputError, match="no kernel"):
        task.verify(model)
    with pytest.raises(InputError, match="no kernel"):
        classifier(*keys).model()
