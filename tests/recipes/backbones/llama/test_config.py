"""What a `config.json` means to the native model."""

import sys

import pytest
import torch

from gacc.launcher.errors import InputError
from gacc.recipes.backbones.llama import config
from gacc.recipes.backbones.llama.model import Llama
from gacc.recipes.hf import HfTask
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.llama import LlamaTask, causal_lm
from tests.recipes.backbones.llama.folders import BASE, LLAMA3, TYPES, arguments, write_config

transformers = pytest.importorskip("transformers")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def read(folder):
    return config.read(Pretrained(str(folder), None))


def theirs(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_has_the_defaults_of_transformers(kind, tmp_path):
    settings = {"model_type": kind, "num_attention_heads": 64}
    shape = read(write_config(tmp_path, settings | ({"use_sliding_window": True} if "qwen" in kind else {})))
    with torch.device("meta"):
        ours, model = Llama(shape), theirs(tmp_path)
    assert {n: x.shape for n, x in ours.state_dict().items()} == {n: x.shape for n, x in model.state_dict().items()}
    names = ("max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "initializer_range", "sliding_window")
    expected = [getattr(model.config, name, None) for name in names]
    assert [shape.positions, shape.norm_eps, shape.tied, shape.init_std, shape.window] == expected
    assert shape.rope.rope_theta == model.config.rope_parameters["rope_theta"]
    assert sum(shape.sliding) == {"llama": 0, "mistral": 32}.get(kind, 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 7.0, "rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 900.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 900.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 1024}},
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_parameters": YARN | {"factor": None, "partial_rotary_factor": 1.0}},
        {"rope_parameters": YARN | {"attention_factor": 0.7, "beta_fast": 8, "beta_slow": 2, "truncate": False}},
        {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"mscale": 1.5, "beta_fast": 4, "beta_slow": 4, "truncate": False}},
    ],
    ids=str,
)
def test_rotary_tables_equal_those_of_transformers_also_after_an_export(settings, tmp_path):
    settings = {"model_type": "llama", "max_position_embeddings": 8192, **settings}
    shape, positions = read(write_config(tmp_path, settings)), torch.arange(0, 600, 7)
    written = config.written(shape, Pretrained(str(tmp_path), None))
    for_version_4 = {key: value for key, value in written.items() if key != "rope_parameters"}
    for folder in (tmp_path, write_config(tmp_path / "out", written), write_config(tmp_path / "older", for_version_4)):
        rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
        tables = rotary(transformers.AutoConfig.from_pretrained(folder))(torch.zeros(1), positions[None])
        torch.testing.assert_close(shape.rope.table(positions, 128), [x[0, :, :64] for x in tables], rtol=0, atol=5e-5)
        assert read(folder) == shape


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma"}, 'model_type="gemma"'),
        ({"logit_scale": 0.5}, "logit_scale=0.5"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=true"),
        ({"is_causal": False}, "is_causal=false"),
        ({"sliding_window": 4}, "sliding_window=4"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias=true"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types="),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, 'layer_types="chunked_attention"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.rope_type="dynamic"'),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}},
            'rope_parameters.rope_type="longrope"',
        ),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor=0.5"),
        ({"rope_scaling": YARN | {"finetuned": True}}, "rope_scaling.finetuned=true"),
    ],
    ids=str,
)
def test_an_unknown_setting_goes_to_transformers_or_is_refused(settings, named, tmp_path, caplog, monkeypatch):
    write_config(tmp_path, {"model_type": "llama", **BASE, **settings})
    assert type(causal_lm(*arguments(tmp_path))) is HfTask
    assert named in caplog.text
    with pytest.raises(InputError, match=rf"{named}.*\+recipe=hf"):
        LlamaTask(*arguments(tmp_path)).blank_model()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=f"{named}.*pip install"):
        causal_lm(*arguments(tmp_path))


@pytest.mark.parametrize("kind", TYPES)
def test_all_that_transformers_writes_is_known(kind, tmp_path):
    transformers.AutoConfig.for_model(kind).to_json_file(tmp_path / "config.json", use_diff=False)
    assert type(causal_lm(*arguments(tmp_path))) is LlamaTask


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_scaling": {"type": "spiral"}, "other": 1}, '"spiral", an unknown rotary type'),
        ({"rope_scaling": {"type": ["yarn"]}}, "an unknown rotary type"),
        ({"rope_scaling": "linear"}, 'rope_scaling="linear"'),
        ({"rope_scaling": {"type": "linear"}}, "no rope_scaling.factor"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3, "high_freq_factor": 0.5}}, "high_freq_factor must not"),
        ({"rope_theta": 0}, "rope_theta=0"),
        ({"hidden_size": "24"}, 'hidden_size="24"'),
        ({"num_hidden_layers": True}, "num_hidden_layers=true"),
        ({"tie_word_embeddings": "false"}, 'tie_word_embeddings="false"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=NaN"),
        ({"model_type": None}, "no model_type"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3, which does not divide"),
        ({"head_dim": 7}, "head_dim of 7"),
        ({"pad_token_id": 999}, "pad_token_id=999"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 layer_types for num_hidden_layers=2"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
    ],
    ids=str,
)
def test_a_bad_value_is_named(settings, named, tmp_path):
    write_config(tmp_path, {"model_type": "llama", **BASE, **settings})
    with pytest.raises(InputError, match=named):
        causal_lm(*arguments(tmp_path))
