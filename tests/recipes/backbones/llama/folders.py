"""Tiny models of each type as `transformers` saves them, with the differences that real checkpoints have."""

import json

import torch

from gacc.recipes.llama import LlamaTask
from tests.recipes.samples import WORDS, randomised, write_text, write_tokenizer

LENGTH = 16
BASE = {
    "vocab_size": len(WORDS),
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 5,
    "eos_token_id": 5,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TYPES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 10,
        "tie_word_embeddings": True,
        "pad_token_id": WORDS.index("the"),
        "rope_theta": 100,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
    },
    "mistral": {
        "sliding_window": 5,
        "head_dim": 4,
        "rms_norm_eps": 0.01,
        "vocab_size": len(WORDS) + 9,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "qwen3": {
        "head_dim": 8,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 30.0,
            "factor": 4,
            "original_max_position_embeddings": 16,
        },
    },
}


def write_config(folder, settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write(folder, kind, shard_size="1GB", **settings):
    """Returns the model. Its `config.json` has only the given keys, so that each type's defaults count."""
    import transformers

    config = {"model_type": kind, **BASE, **settings}
    read = transformers.AutoConfig.from_pretrained(write_config(folder, config))
    model = randomised(transformers.AutoModelForCausalLM.from_config(read), std=0.2)
    for name, parameter in model.named_parameters():
        parameter.data += "norm" in name
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_config(folder, config)
    write_tokenizer(folder)
    write_tokenizer(folder / "words")
    write_text(folder / "text.txt")
    return model.eval()


def arguments(folder, **model):
    return {"pretrained": str(folder), **model}, {"path": str(folder / "text.txt"), "seq_len": LENGTH}


def task_of(folder, **model):
    return LlamaTask(*arguments(folder, **model))


def keys_of(folder, **model):
    """The keys of a run, for `tests.ranks`. With a tokenizer apart from the model, no rank imports `transformers`."""
    model, data = arguments(folder, **model)
    data["tokenizer"] = str(folder / "words")
    return {"task._target_": "gacc.recipes.llama.causal_lm", "task.model": model, "task.data": data}


TOKENS = torch.randint(len(WORDS), (3, LENGTH), generator=torch.Generator().manual_seed(0))


def assert_same_logits(ours, theirs, tokens=TOKENS):
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(tokens), theirs(tokens).logits, rtol=0, atol=1e-4)
