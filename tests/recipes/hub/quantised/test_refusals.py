"""Quantised files that gacc cannot read as they are meant are refused, with the cause."""

import json

import pytest
import torch

pytest.importorskip("transformers")

from gacc.launcher.errors import InputError
from gacc.recipes.hub import hub
from gacc.recipes.hub.headers import read_headers
from gacc.recipes.hub.source import Pretrained
from tests.cli import gacc_here
from tests.recipes.hub.quantised.folders import mxfp4_parts, store

FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}
FP8_PARTS = {"a.weight": torch.ones(6, 8).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(2, 2)}
MXFP4 = {"quant_method": "mxfp4"}
MXFP4_PARTS = mxfp4_parts("down_proj", 2, 64, 3)
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
STATE = "a.weight.quant_state.bitsandbytes__nf4"


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def state(**changes):
    settings = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [8, 16]} | changes
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


BNB_PARTS = {"a.weight": bytes_of(64, 1), "a.weight.absmax": torch.ones(2), STATE: state()}
NESTED_PARTS = BNB_PARTS | {
    "a.weight.absmax": bytes_of(2),
    "a.weight.nested_absmax": torch.ones(1),
    "a.weight.nested_quant_map": torch.ones(256),
    STATE: state(nested_blocksize=256, nested_offset=0.5),
}


def compressed(form="float-quantized", **scheme):
    scheme = {"type": "float", "num_bits": 8, "strategy": "channel"} | scheme
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"0": {"weights": scheme}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "with GPTQ"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "with AWQ"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "bitsandbytes 8-bit"),
        ({"quantization_config": {"quant_method": "fbgemm_fp8"}}, "with fbgemm_fp8"),
        ({"quantization_config": {"bits": 4}, "quantization": {"bits": 4}}, "with MLX"),
        ({"quantization_config": {"bits": 4}}, "no quant_method"),
        ({"quantization_config": "fp8"}, "quantization_config='fp8'"),
        ({"quantization_config": FP8 | {"weight_block_size": [0, 4]}}, r"weight_block_size=\[0, 4\]"),
        ({"quantization_config": compressed("pack-quantized")}, "compressed-tensors in the format pack-quantized"),
        ({"compression_config": compressed(type="int")}, "compressed-tensors int8"),
        ({"quantization_config": compressed(symmetric=False)}, "zero points"),
        ({"quantization_config": compressed(strategy="group")}, "the strategy group"),
        ({"quantization_config": compressed() | {"transform_config": {"config_groups": {}}}}, "transform_config"),
    ],
)
def test_another_format_is_named_before_weights_are_fetched(tmp_path, monkeypatch, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr(hub, "fetch", lambda name, patterns, *_: asked.extend(patterns) or tmp_path)
    with pytest.raises(InputError, match=named):
        Pretrained("some/model", None).weights_folder()
    assert "config.json" in asked and not any("safetensors" in pattern for pattern in asked)
    assert Pretrained("some/model", None, with_weights=False).config == config


@pytest.mark.slow
def test_a_plan_refuses_another_format(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = gacc_here("plan", "+recipe=llama", f"model.pretrained={tmp_path}")
    assert done.status == 2 and "with GPTQ" in done.err


def test_gguf_is_named(tmp_path):
    (file := tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in file, tmp_path:
        with pytest.raises(InputError, match="with GGUF"):
            Pretrained(str(name), None).weights_folder()
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="with GGUF"):
        Pretrained(str(tmp_path), None).weights_folder()


@pytest.mark.parametrize(
    ("settings", "weights", "named"),
    [
        (FP8, FP8_PARTS | {"a.weight_scale_inv": None}, "fp8, but its weights lack a.weight_scale_inv"),
        (FP8, FP8_PARTS | {"a.weight_scale_inv": torch.ones(1, 2)}, r"wrong shape, \(1, 2\).* calls for \(2, 2\)"),
        (FP8, FP8_PARTS | {"a.weight_scale_inv": torch.ones(())}, "wrong shape"),
        (FP8, FP8_PARTS | {"a.weight_scale_inv": torch.ones(2, 2).int()}, "weight_scale_inv has the dtype I32"),
        (FP8, FP8_PARTS | {"a.weight": torch.ones(6, 8)}, "scale of a weight that is missing, or is not in fp8"),
        (FP8, FP8_PARTS | {"a.weight": torch.ones(6, 8).to(torch.int8)}, "wrong shape"),
        (MXFP4, MXFP4_PARTS | {"down_proj_scales": None}, "lack down_proj_scales"),
        (MXFP4, MXFP4_PARTS | {"down_proj_blocks": None}, "lack down_proj_blocks"),
        (MXFP4, MXFP4_PARTS | {"down_proj_scales": bytes_of(2, 2, 3)}, r"wrong shape.* calls for \(2, 3, 2\)"),
        (MXFP4, MXFP4_PARTS | {"down_proj_scales": torch.ones(2, 3, 2)}, "has the dtype F32"),
        (MXFP4, MXFP4_PARTS | {"down_proj_blocks": bytes_of(2, 3, 32)}, "down_proj_blocks has the wrong shape"),
        (BNB, BNB_PARTS | {"a.weight.absmax": None}, "lack a.weight.absmax"),
        (BNB, BNB_PARTS | {"a.weight.absmax": torch.ones(3)}, r"wrong shape.* calls for \(2,\)"),
        (BNB, BNB_PARTS | {"a.weight.absmax": bytes_of(2)}, "absmax has the dtype U8"),
        (BNB, BNB_PARTS | {STATE: None}, "lack a.weight.quant_state"),
        (BNB, BNB_PARTS | {STATE: None, "a.weight.absmax": None}, "a.weight has the dtype U8, and its scales are"),
        (BNB, BNB_PARTS | {STATE: state()[:-3]}, "is not valid"),
        (BNB, BNB_PARTS | {STATE: state(quant_type="af4")}, r"is not valid \(quant_type"),
        (BNB, BNB_PARTS | {"a.weight": bytes_of(63, 1)}, "one column of 64 bytes"),
        (BNB, NESTED_PARTS | {"a.weight.nested_absmax": None}, "lack a.weight.nested_absmax"),
        (BNB, NESTED_PARTS | {"a.weight.nested_quant_map": torch.ones(16)}, "nested_quant_map has the wrong shape"),
        (BNB, NESTED_PARTS | {STATE: state()}, "lacks the nested_blocksize"),
        (None, BNB_PARTS, "with bitsandbytes 4-bit, and its config.json does not say so"),
        (FP8, MXFP4_PARTS, "with mxfp4, and its config.json does not say so"),
        (None, {"a.qweight": torch.ones(2, 2).int()}, "GPTQ or AWQ"),
    ],
)
def test_bad_scales_are_named(tmp_path, settings, weights, named):
    store(tmp_path, {name: x for name, x in weights.items() if x is not None}, settings)
    with pytest.raises(InputError, match=named):
        read_headers(Pretrained(str(tmp_path), None))


def test_a_file_that_is_cut_short_later_is_named(tmp_path):
    stored = read_headers(Pretrained(str(store(tmp_path, FP8_PARTS, FP8)), None))["a.weight"]
    stored.path.write_bytes(stored.path.read_bytes()[:-8])
    with pytest.raises(InputError, match=f"cannot read {stored.path}"):
        stored.load()
