"""Tiny random models whose config keys, tensor names and files are spelt as on the hub."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.recipes.samples import WORDS, write_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 1, "max_position_embeddings": 64, "vocab_size": len(WORDS)}
OUTER = {"torch_dtype": "bfloat16", "transformers_version": "4.51.0", "bos_token_id": 2, "eos_token_id": 5}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_3_5 = TEXT | {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "eos_token_id": 5,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.5}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

CONFIGS = {
    "llama": {"architectures": ["LlamaForCausalLM"], **TEXT, **OUTER, "tie_word_embeddings": True}
    | {"rope_theta": 500000.0, "rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 16}},
    "olmo2": {"architectures": ["Olmo2ForCausalLM"], **TEXT, **OUTER, "tie_word_embeddings": False}
    | {"rope_theta": 500000, "rope_scaling": None, "pad_token_id": 0, "a_key_of_its_maker": [1, {"b": None}]},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], **TEXT, **OUTER, **EXPERTS, "head_dim": 16}
    | {"rope_theta": 1000000.0, "rope_scaling": None, "norm_topk_prob": True, "max_window_layers": 2},
    "gemma3": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        **OUTER,
        "eos_token_id": [5, 3],
        "image_token_index": len(WORDS),
        "mm_tokens_per_image": 4,
        "text_config": {**TEXT, "model_type": "gemma3_text", "head_dim": 16, "sliding_window": 4}
        | {"sliding_window_pattern": 2, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        "vision_config": {**SIZES, "model_type": "siglip_vision_model", "image_size": 8, "patch_size": 2}
        | {"vision_use_head": False},
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "transformers_version": "4.57.0.dev0",
        "text_config": QWEN_3_5,
        "vision_config": QWEN_VISION | {"model_type": "qwen3_5"},
    },
    "qwen3_5_moe": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": {**QWEN_3_5, **EXPERTS, "shared_expert_intermediate_size": 16}
        | {"model_type": "qwen3_5_moe_text", "tie_word_embeddings": False},
        "vision_config": QWEN_VISION | {"model_type": "qwen3_5_moe"},
    },
}
FILES = {
    "generation_config.json": '{"eos_token_id":[5,3],   "max_new_tokens":20}',
    "preprocessor_config.json": '{"size":8}',
    "LICENSE": "Some terms.",
    "README.md": "A model card.",
    ".gitattributes": "*.safetensors filter=lfs",
    "configuration.json": '{"framework":"Pytorch"}',
}
UNTRAINED = ("vision_tower.", "multi_modal_projector.", "model.visual.", "mtp.")


def own_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def stored_as(kind, name, tensor):
    """The names and values under which the hub's files have a tensor of `transformers` 5."""
    if kind == "gemma3":
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return {name.replace("vision_model.", "").replace("vision_tower.", "vision_tower.vision_model."): tensor}
    if kind == "qwen3_moe" and ".experts." in name:
        layer, _, matrices = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if matrices == "gate_up_proj" else ("down_proj",)
        return {
            f"{layer}.{index}.{part}.weight": values
            for index, expert in enumerate(tensor)
            for part, values in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    return {name: tensor}


def write(folder, kind):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | {"model_type": kind}))
    torch.manual_seed(0)
    weights = {}
    for name, parameter in own_class(folder)(transformers.AutoConfig.from_pretrained(folder)).named_parameters():
        weights |= stored_as(kind, name, parameter.detach() + 0.2 * torch.randn_like(parameter))
    embedding = next(x for name, x in weights.items() if name.endswith("embed_tokens.weight"))
    embedding[WORDS.index("[END]")] = 0  # As a base model's end-of-turn token, whose row LoRA then trains.
    if kind.startswith("qwen3_5"):  # Its extra layer stores experts one by one, even where the others are fused.
        weights["mtp.fc.weight"] = torch.randn(32, 64)
        weights["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.randn(32, 16)

    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(places.values()):
        shard = {name: x.bfloat16() for name, x in weights.items() if places[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    for name, text in FILES.items():
        (folder / name).write_text(text)
    write_tokenizer(folder, first="[CLS]")
    return folder


def weights_in(folder):
    return {name: x.clone() for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}
