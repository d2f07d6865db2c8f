"""Adapters that `peft` wrote over tiny chat models, and the configs of runs that start from them."""

import json

import torch

from gacc.launcher.config.compose import Composer
from tests.recipes.sft.jobs import their_loss

ATTENTION = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]}


def write_adapter(base, folder, vocab_size=None, **settings):
    """Returns the `peft` model, in which every trained tensor has moved."""
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocab_size is not None:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **ATTENTION | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def config_of(base, start, *lines, recipe="sft"):
    """The config as the command line gives it. `base` holds the data."""
    data = [f"data.path={base}/train.jsonl", f"data.eval_path={base}/eval.jsonl", "data.seq_len=200"]
    composer = Composer()
    cfg = composer.compose([f"+recipe={recipe}", f"model.pretrained={start}", "device=cpu", *data, *lines])
    return composer.validate(cfg)


@torch.no_grad()
def held_out_loss(model, base, tokenizer=None):
    import transformers

    rows = [json.loads(line) for line in (base / "eval.jsonl").read_text().splitlines()]
    return their_loss(model, transformers.AutoTokenizer.from_pretrained(tokenizer or base), rows).item()
