"""`model.config` gives the model that `transformers` builds from a `config.json` edited by hand."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers

from gacc.launcher.errors import InputError
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from gacc.recipes.hf import HfTask
from gacc.recipes.hub.overrides import parsed
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.llama import LlamaTask, causal_lm
from gacc.recipes.sft import HfSft, LlamaSft, sft
from tests.recipes import hub_models
from tests.recipes.backbones.llama import folders
from tests.recipes.backbones.llama.folders import TOKENS
from tests.recipes.samples import edit_json, reviews, write_model, write_rows, write_text

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 2.0}
BYTES = {"tokenizer": "bytes", "seq_len": 16}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in "llama", "qwen2":  # One has the older rotary spelling, and one the newer.
        folders.write(root / kind, kind, **folders.TYPES[kind])
    for kind in "qwen3_moe", "gemma3", "qwen3_5":
        hub_models.write(root / kind, kind)
    write_model(root / "bert", "bert")
    write_model(root / "gpt2", "gpt2")
    write_text(root / "text.txt")
    return root


def task_of(make, folder, config, **keys):
    data = {"path": str(folder.parent / "text.txt"), "seq_len": 16}
    return make({"pretrained": str(folder), "config": config, **keys}, data)


def logits_of(task, model, tokens=TOKENS):
    with torch.no_grad():
        return task.backbone.outputs(model.eval(), {"tokens": tokens}).logits()


def their_logits(folder, auto=transformers.AutoModelForCausalLM, tokens=TOKENS):
    with torch.no_grad():
        return auto.from_pretrained(folder, dtype=torch.float32)(tokens).logits


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def edited(folder, copy, edit):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    if "text_config" in config:
        edit = {"text_config": config["text_config"] | edit}
    edit_json(copy / "config.json", **edit)
    return copy


@pytest.mark.parametrize(
    ("make", "kind", "config", "edit"),
    [
        (LlamaTask, "llama", {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        (LlamaTask, "llama", {"rope_scaling": None, "rms_norm_eps": 1}, {"rope_scaling": None, "rms_norm_eps": 1.0}),
        (
            LlamaTask,
            "qwen2",
            {"rope_theta": 7, "rope_scaling": {"type": "linear", "factor": 2}},
            {"rope_parameters": LINEAR | {"rope_theta": 7.0}},
        ),
        (
            LlamaTask,
            "qwen2",
            {"max_position_embeddings": 256, "rope_parameters": {"factor": 4}},
            {"rope_parameters": YARN | {"rope_theta": 50.0, "original_max_position_embeddings": 64}},
        ),
        (
            HfTask,
            "llama",
            {"rope_parameters.rope_theta": 7, "hidden_act": "gelu"},
            {"rope_theta": 7, "hidden_act": "gelu"},
        ),
        (HfTask, "qwen3_moe", {"num_experts_per_tok": 1, "rope_scaling": YARN}, None),
        (HfTask, "gemma3", {"rope_parameters": {"factor": 2}}, {"rope_scaling": LINEAR}),
        (
            HfTask,
            "gemma3",
            {"text_config": {"rope_parameters": {"sliding_attention": {"rope_theta": 5}}}, "sliding_window_pattern": 3},
            {"rope_local_base_freq": 5.0, "sliding_window_pattern": 3},
        ),
        (HfTask, "qwen3_5", {"rms_norm_eps": 1}, {"rms_norm_eps": 1.0}),
        (
            GptTask,
            "gpt2",
            {"layer_norm_epsilon": 0.5, "num_attention_heads": 4},
            {"layer_norm_epsilon": 0.5, "n_head": 4},
        ),
        (HfTask, "gpt2", {"num_attention_heads": 4}, {"n_head": 4}),
        (BertTask, "bert", {"hidden_act": "relu"}, None),
    ],
)
def test_the_model_and_its_export_are_those_of_an_edited_file(models, tmp_path, make, kind, config, edit):
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    expected = their_logits(edited(models / kind, tmp_path / "edited", edit or config), auto)
    assert (expected - their_logits(models / kind, auto)).abs().max() > 1e-3
    task = task_of(make, models / kind, config)
    model = task.model()
    assert_close(logits_of(task, model), expected)
    (tmp_path / "out").mkdir()
    task.backbone.export(task.model_spec(), model.state_dict(), tmp_path / "out")
    assert_close(their_logits(tmp_path / "out", auto), expected)


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (LlamaTask, {"attention_bias": True, "initializer_range": 0.2, "rope_parameters": YARN, "head_dim": 6}),
        (GptTask, {"activation_function": "relu", "initializer_range": 0.2, "n_positions": 20}),
        (BertTask, {"layer_norm_eps": 0.5, "initializer_range": 0.2, "type_vocab_size": 3}),
    ],
)
def test_a_model_with_no_files_takes_overrides(tmp_path, make, config):
    task = make({"hidden": 16, "config": config}, BYTES)
    model = task.model()
    assert next(model.parameters()).std().item() == pytest.approx(0.2, rel=0.1)
    task.backbone.export(task.model_spec(), model.state_dict(), tmp_path)
    read = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    read.get("rope_parameters", {}).pop("rope_theta", None)
    assert {key: read[key] for key in config} == config
    auto = transformers.AutoModelForMaskedLM if make is BertTask else transformers.AutoModelForCausalLM
    assert_close(logits_of(task, model), their_logits(tmp_path, auto))


def test_a_classifier_of_transformers_takes_overrides(models, tmp_path):
    data = {"path": write_rows(tmp_path / "rows.jsonl", reviews(20, 0)), "seq_len": 16}
    model = {"pretrained": str(models / "qwen2"), "config": {"rope_theta": 7}}
    assert classifier(model, data).model().config.rope_parameters["rope_theta"] == 7
    with pytest.raises(InputError, match="takes the tokenizer's pad token"):
        classifier(model | {"config": {"pad_token_id": 1}}, data).model()


def test_the_choice_of_the_native_llama_sees_the_overrides(models):
    assert type(task_of(sft, models / "qwen2", {"rope_scaling": LINEAR})) is LlamaSft
    assert type(task_of(sft, models / "qwen2", {"rope_scaling": LINEAR | {"rope_type": "dynamic"}})) is HfSft


def test_an_override_can_mend_a_file(models, tmp_path):
    folder = edited(models / "llama", tmp_path / "wrong", {"intermediate_size": 8})
    shutil.copy(models / "text.txt", tmp_path)
    task = task_of(LlamaTask, folder, {"intermediate_size": 40})
    assert_close(logits_of(task, task.model()), their_logits(models / "llama"))


def test_an_end_token_reaches_the_generation_config(models, tmp_path):
    task = task_of(LlamaTask, models / "llama", {"bos_token_id": 7})
    task.export(task.model().state_dict(), tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).bos_token_id == 7


def test_tying_reaches_both_levels_of_a_model_with_towers(models):
    overrides = parsed({"text_config": {"tie_word_embeddings": False}}, None)
    config = Pretrained(str(models / "qwen3_5"), None, overrides=overrides).config
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


_OF_ANY_LLAMA = [
    ("llama", {"max_positon_embeddings": 9}, "has no key max_positon_embeddings. Did you mean max_position_embeddings"),
    ("llama", {"output_router_logits": True}, "a llama config has no key output_router_logits"),
    ("llama", {"rms_norm_eps": "small"}, "model.config.rms_norm_eps=small: "),
    ("llama", {"max_position_embeddings": True}, "model.config.max_position_embeddings=true: "),
    ("llama", {"hidden_size": {"a": 1}}, "hidden_size is one value"),
    ("llama", {"rope_parameters": {"facter": 2}}, "rope_type=llama3 has no key facter. Did you mean factor"),
    ("llama", {"rope_parameters": {"beta_fast": 2}}, "rope_type=llama3 has no key beta_fast"),
    ("llama", {"rope_scaling": {"factor": "big"}}, "model.config.rope_scaling.factor=big: Input should be a valid"),
    ("llama", {"rope_scaling": {"rope_type": "yam"}}, "rope_type=yam: Input should be 'default', 'linear'"),
    ("llama", {"rope_scaling": 2}, "rope_scaling takes a mapping"),
    ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "set the same value. Keep one"),
    ("llama", {"partial_rotary_factor": 0.5}, "has no key partial_rotary_factor"),
    ("qwen2", {"rope_scaling": {"rope_type": "linear"}}, "model.config.rope_scaling.rope_type=linear"),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 4}, "sliding_window=4: it has no effect"),
    ("llama", {"intermediate_size": 8, "rope_theta": 5}, "model.config.intermediate_size=8 disagrees with the weights"),
    ("llama", {"num_hidden_layers": 1}, "model.config.num_hidden_layers=1 disagrees with the weights"),
    ("llama", {"tie_word_embeddings": False}, "model.config.tie_word_embeddings=false disagrees with the weights"),
    ("llama", {"num_hidden_layers": 10**9}, "and the limit is 10,000"),
    ("llama", {"dtype": "float16"}, "`precision` and `gacc export --dtype` choose the dtype"),
]


@pytest.mark.parametrize(("kind", "config", "message"), _OF_ANY_LLAMA)
def test_the_native_llama_names_bad_input_without_transformers(models, monkeypatch, kind, config, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    data = {"path": str(models / "text.txt"), "seq_len": 16, "tokenizer": str(models / kind / "words")}
    with pytest.raises(InputError, match=re.escape(message)):
        causal_lm({"pretrained": str(models / kind), "config": config}, data).model()


@pytest.mark.parametrize(
    ("make", "kind", "config", "message"),
    [
        *((HfTask, *case) for case in _OF_ANY_LLAMA),
        (HfTask, "llama", {"hidden_act": "gleu"}, "with model.config.hidden_act=gleu"),
        (HfTask, "qwen3_moe", {"tie_word_embeddings": True}, "their head differs from their embedding"),
        (HfTask, "qwen3_moe", {"num_experts": 2}, "model.config.num_experts=2 disagrees with the weights"),
        (HfTask, "qwen3_moe", {"num_experts_per_tok": 80}, "with model.config.num_experts_per_tok=80, the model fails"),
        (HfTask, "qwen3_moe", {"router_aux_loss_coef": 0.5}, "no effect. The balancing loss is off; model.config."),
        (HfTask, "qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": -1}, "a negative weight"),
        (HfTask, "qwen3_5", {"text_config": {"hiden_size": 2}}, "Did you mean hidden_size"),
        (HfTask, "qwen3_5", {"rms_norm_eps": 1, "text_config": {"rms_norm_eps": 2}}, "set the same value"),
        (HfTask, "qwen3_5", {"full_attention_interval": 1}, "full_attention_interval"),
        (HfTask, "qwen3_5", {"vision_config": {"depth": 2}}, "gacc trains only the text model"),
        (HfTask, "gemma3", {"rope_parameters": {"local": {"factor": 2}}}, "has rope_parameters for each of"),
        (HfTask, "gpt2", {"rope_theta": 5}, "a gpt2 config has no key rope_theta"),
        (HfTask, "gpt2", {"n_positions": 99}, "model.config.n_positions=99 disagrees with the weights"),
        (GptTask, "gpt2", {"max_position_embeddings": 99}, "model.config.max_position_embeddings=99 disagrees"),
        (GptTask, "gpt2", {"n_head": 3}, "with model.config.n_head=3, its config.json has"),
        (GptTask, "gpt2", {"attn_pdrop": 2}, "model.config.attn_pdrop=2.0: Input should be less than 1"),
        (BertTask, "bert", {"layer_norm_esp": 0.1}, "Did you mean layer_norm_eps"),
        (BertTask, "bert", {"is_decoder": True}, "with model.config.is_decoder=true, it has is_decoder=True"),
    ],
)
def test_bad_input_is_named(models, make, kind, config, message):
    with pytest.raises(InputError, match=re.escape(message)):
        task_of(make, models / kind, config).model()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"config": {"hidden_size": 8}}, "with no model.pretrained, model.hidden sets that"),
        (
            {"config": {"max_position_embeddings": 8}},
            "data.seq_len=16, but with model.config.max_position_embeddings=8",
        ),
        ({"config": {"hidden_act": "gelu"}}, "which gacc's own Llama lacks"),
        ({"config": {"attention_dropout": 0.2}, "dropout": 0.1}, "Add model.dropout=null"),
        ({"revision": "v1"}, "model.revision=v1 is set, and model.pretrained is not"),
        ({"revision": "v1", "pretrained": "."}, "model.pretrained=. is a local folder"),
    ],
)
def test_keys_that_do_not_go_together(model, message):
    with pytest.raises(InputError, match=re.escape(message)):
        LlamaTask(model, BYTES).model()
