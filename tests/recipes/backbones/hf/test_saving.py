import json
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("transformers")

from gacc.launcher.checkpoint.lazy_state import LazyState, LazyTensor
from gacc.launcher.errors import InputError
from gacc.recipes.hf import HfTask
from tests.recipes.backbones.hf.models import auto_of, task_of, write
from tests.recipes.samples import WORDS, write_tokenizer
from tests.sweep import unequal


@pytest.mark.parametrize("kind", ["mixtral", "gpt2", "nomic_bert"])
def test_an_export_has_the_files_of_save_pretrained(tmp_path, kind):
    write(tmp_path, kind)
    theirs = auto_of(kind).from_pretrained(tmp_path, dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path / "theirs")
    (tmp_path / "ours").mkdir()
    task = task_of(tmp_path, dropout=None)
    task.export({name: tensor.clone() for name, tensor in theirs.state_dict().items()}, tmp_path / "ours")
    assert not unequal(*(load_file(tmp_path / whose / "model.safetensors") for whose in ("ours", "theirs")))
    configs = [json.loads((tmp_path / whose / "config.json").read_text()) for whose in ("ours", "theirs")]
    assert configs[0] == configs[1] and configs[0]["dtype"] == "bfloat16"


def test_an_export_reads_each_tensor_once_and_holds_one_at_a_time(tmp_path):
    write(tmp_path, "mixtral")
    task, reads, held = task_of(tmp_path), Counter(), []
    state = task.model().state_dict()

    def read(name):
        assert not any(reference() is not None for reference in held)
        reads[name] += 1
        held.append(weakref.ref((tensor := state[name].clone()).untyped_storage()))
        return tensor

    lazy = LazyState({name: LazyTensor(x.to("meta"), partial(read, name)) for name, x in state.items()}, 100_000)
    (out := tmp_path / "out").mkdir()
    task.export(lazy, out)
    assert reads == dict.fromkeys(state, 1) and len(list(out.glob("model-*.safetensors"))) > 1
    assert not unequal(auto_of("mixtral").from_pretrained(out).state_dict(), state)


def test_a_conversion_that_needs_values_is_exported_too(tmp_path, monkeypatch):
    write(tmp_path, "nomic_bert")
    task, cat = task_of(tmp_path), torch.cat
    state = task.model().state_dict()
    monkeypatch.setattr(torch, "cat", lambda *args, **kwargs: cat(*args, **kwargs).mul_(1))
    (out := tmp_path / "out").mkdir()
    task.export(state, out)
    assert not unequal(*(load_file(folder / "model.safetensors") for folder in (out, tmp_path)))


def test_added_tokens_are_exported_in_every_table_that_grew(tmp_path):
    write(tmp_path, "gemma3n_text")
    write_tokenizer(tmp_path, added=["[E1]"])
    (path := tmp_path / "added.txt").write_text(f"[E1] {' '.join(WORDS[6:])}\n" * 20)
    task = HfTask({"pretrained": str(tmp_path)}, {"path": str(path), "seq_len": 16})
    (out := tmp_path / "out").mkdir()
    task.export(state := task.model().state_dict(), out)
    assert len(state["model.embed_tokens_per_layer.weight"]) == len(WORDS) + 1
    assert not unequal(auto_of("gemma3n_text").from_pretrained(out).state_dict(), state)


def test_weights_of_another_model_are_not_exported(tmp_path):
    write(tmp_path, "llama")
    task = task_of(tmp_path)
    with pytest.raises(InputError, match=r"differ in value_head\.weight"):
        task.export(task.model().state_dict() | {"value_head.weight": torch.zeros(1)}, tmp_path)
