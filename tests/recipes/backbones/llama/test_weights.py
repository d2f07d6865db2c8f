"""From a model's files to its first weights, and back to files."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from gacc.launcher.errors import InputError
from gacc.recipes.llama import LlamaTask, causal_lm
from tests.cli import gacc, gacc_here, metrics
from tests.recipes.backbones.llama.folders import LENGTH, TYPES, assert_same_logits, task_of, write
from tests.recipes.samples import WORDS, edit_json, edit_weights, load_export, their_loss, write_tokenizer
from tests.recipes.test_round_trips import skip_unless_served, succeed

transformers = pytest.importorskip("transformers")

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


def without(weights, name):
    return {key: tensor for key, tensor in weights.items() if key != name}


FORMS = {
    "the head too": lambda w: w | {HEAD: w[EMBEDDING].clone()},
    "only the head": lambda w: without(w, EMBEDDING) | {HEAD: w[EMBEDDING]},
    "only the body": lambda w: {name.removeprefix("model."): tensor for name, tensor in w.items()},
    "compiled": lambda w: {f"_orig_mod.{name}": tensor for name, tensor in w.items()},
    "rotary tables": lambda w: w | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_tied_models_file_loads(form, tmp_path, caplog):
    model = write(tmp_path, "llama", tie_word_embeddings=True)
    edit_weights(tmp_path, FORMS[form])
    assert_same_logits(task_of(tmp_path).model(), model)
    assert not [record for record in caplog.records if record.name.startswith("gacc") and record.levelname != "INFO"]


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        ({"intermediate_size": 48}, dict, r"down_proj.weight has the shape \(24, 40\).*calls for \(24, 48\)"),
        ({"vocab_size": 99}, dict, "lm_head.weight has the shape"),
        ({"attention_bias": True}, dict, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": True}, dict, "two that differ"),
        ({"quantization_config": {"quant_method": "awq"}}, dict, "quantised with AWQ"),
        ({}, lambda w: w | {UP: w[UP].to(torch.int8)}, f"{UP} is quantised"),
        ({}, lambda w: without(w, HEAD), f"lack {HEAD}"),
    ],
)
def test_weights_that_do_not_fit_are_named(settings, change, named, tmp_path):
    write(tmp_path, "llama")
    edit_json(tmp_path / "config.json", **settings)
    edit_weights(tmp_path, change)
    with pytest.raises(InputError, match=named):
        task_of(tmp_path).model()


def test_a_missing_shard_is_named_unless_the_start_is_random(tmp_path):
    write(tmp_path, "qwen2", "20KB", initializer_range=0.5)
    (shard := max(tmp_path.glob("model-*.safetensors"))).unlink()
    with pytest.raises(InputError, match=f"{shard.name}, which is not there"):
        task_of(tmp_path).model()
    for name, parameter in task_of(tmp_path, init="random").model().named_parameters():
        if parameter.dim() == 2:
            assert parameter.std().item() == pytest.approx(0.5, rel=0.2)
        else:
            assert parameter.eq(0 if name.endswith("bias") else 1).all()


def test_a_tensor_with_no_place_is_warned_of(tmp_path, caplog):
    write(tmp_path, "llama", mlp_bias=True)
    edit_json(tmp_path / "config.json", mlp_bias=False)
    task_of(tmp_path).model()
    assert "model.layers.0.mlp.down_proj.bias" in caplog.text


def test_added_tokens_grow_the_embedding_and_the_head(tmp_path):
    stored = write(tmp_path, "llama").state_dict()
    write_tokenizer(tmp_path, added=["[E1]"])
    (tmp_path / "text.txt").write_text("the [E1] film was good\n" * 99)
    state = (task := task_of(tmp_path)).model().state_dict()
    for name in (EMBEDDING, HEAD):
        torch.testing.assert_close(state[name], torch.cat([stored[name], stored[name].mean(0, keepdim=True)]))
    (out := tmp_path / "out").mkdir()
    task.export(state, out)
    assert load_export(out, "AutoModelForCausalLM")[0].config.vocab_size == len(WORDS) + 1


def test_a_new_model_exports_as_a_llama(tmp_path):
    task = LlamaTask({"hidden": 16, "heads": 4, "kv_heads": 2}, {"tokenizer": "bytes"}, rope_theta=20)
    model = task.model()
    for parameter in model.parameters():
        parameter.data *= 1 if parameter.dim() == 1 else 15
    task.export(model.state_dict(), tmp_path)
    assert HEAD not in load_file(tmp_path / "model.safetensors")
    assert_same_logits(model, load_export(tmp_path, "AutoModelForCausalLM")[0])


_WITHOUT_TRANSFORMERS = """
import shutil, sys
sys.modules["transformers"] = None
from gacc.launcher.commands.main import main
source, *keys = sys.argv[1:]
assert main(["train", *keys, "train.steps=2", "run.dir=run"]) == 0
shutil.rmtree(source)
assert main(["train", "train.steps=4", "run.dir=run"]) == 0
assert main(["export", "run", "out"]) == 0
"""


@pytest.mark.slow
def test_a_run_needs_no_transformers_and_outlives_its_source(tmp_path):
    write(source := tmp_path / "model", "qwen3", "20KB", **TYPES["qwen3"])
    text = shutil.copy(source / "text.txt", tmp_path)
    keys = ["+recipe=llama", f"model.pretrained={source}", f"data.path={text}", f"data.seq_len={LENGTH}", "device=cpu"]
    keys.append("schedule.warmup_steps=1")  # The recipe's would be fitted to each run's first length.
    succeed(gacc_here("train", *keys, "train.steps=4", f"run.dir={tmp_path / 'whole'}"))
    succeed(gacc(source, *keys, command=[sys.executable, "-c", _WITHOUT_TRANSFORMERS], cwd=tmp_path))
    reported = metrics(tmp_path / "run")[-1]["eval_loss"]
    assert reported == metrics(tmp_path / "whole")[-1]["eval_loss"]

    task = LlamaTask({"pretrained": str(tmp_path / "out")}, {"path": text, "seq_len": LENGTH})
    batch, (model, _) = (
        task.collate(list(task.dataset("eval")), []),
        load_export(tmp_path / "out", "AutoModelForCausalLM"),
    )
    assert their_loss(model, batch).item() / task.count(batch) == pytest.approx(reported, abs=1e-5)
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]


@pytest.mark.slow
def test_smollm2_gives_the_logits_of_transformers():
    skip_unless_served(name := "HuggingFaceTB/SmolLM2-135M")
    task = causal_lm({"pretrained": name}, {"seq_len": 64})
    assert type(task) is LlamaTask
    text = "A launcher starts the ranks, and each of them reads only its own share of the weights. " * 3
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert_same_logits(
        task.model(), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens
    )
