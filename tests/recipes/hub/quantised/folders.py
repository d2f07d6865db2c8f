"""Tiny quantised models, written by their own libraries where those run on a CPU, and the floats that they give."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.recipes.hub_models import weights_in
from tests.recipes.samples import edit_json

CAUSAL = transformers.AutoModelForCausalLM


def store(folder, weights, settings):
    """Replaces a folder's weights with two shards, so that a weight and its scales lie in different files."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(sorted(weights))}
    for file in set(places.values()):
        shard = {name: x.contiguous() for name, x in weights.items() if places[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def their_fp8(weights, block, scale_fmt="float"):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    return Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)


def to_fp8(folder, block=(4, 8), scale_fmt="float", chosen=("_proj", ".w1.", ".w2.", ".w3.", "mtp.", ".mlp.linear_")):
    weights = weights_in(folder)
    matrices = {name: x for name, x in weights.items() if x.dim() > 1 and any(part in name for part in chosen)}
    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_fmt}
    return store(folder, weights | their_fp8(matrices, block, scale_fmt), settings)


def mxfp4_parts(name, experts, inputs, outputs, exponents=(119, 124)):
    """Any bytes are valid codes. `transformers` quantises to mxfp4 only on a GPU."""
    shape = experts, outputs, inputs // 32
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(*exponents, shape, dtype=torch.uint8),
    }


def to_mxfp4(folder):
    weights = {}
    for name, x in weights_in(folder).items():
        weights |= mxfp4_parts(name, *x.shape) if x.dim() == 3 else {name: x}
    return store(folder, weights, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def to_bnb(folder, auto=CAUSAL, dtype=torch.bfloat16, kind="nf4", double=True, **options):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **options
    )
    with torch.compiler.set_stance("force_eager"):
        model = auto.from_pretrained(folder, dtype=dtype, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder / "quantised")
    settings = json.loads((folder / "quantised/config.json").read_text())["quantization_config"]
    return store(folder, weights_in(folder / "quantised"), settings)


def without_repacking(model):
    """On a CPU with AVX-512 bf16, `bitsandbytes` would serve a model in bf16, and refuse its tiny layers."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def dequantised(folder, auto=CAUSAL):
    """The fp32 model that `transformers` makes of a quantised folder."""
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    if method == "bitsandbytes":
        with torch.compiler.set_stance("force_eager"):
            return auto.from_pretrained(folder, dtype=torch.float32, device_map="cpu").dequantize().float()
    config = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}[method](dequantize=True)
    return auto.from_pretrained(folder, dtype=torch.float32, quantization_config=config, use_kernels=False)
