"""Tiny chat models, runs on them, and the same runs in `transformers` and `peft`, one conversation at a time."""

import json
from types import SimpleNamespace

import torch

from gacc.launcher.assembly.instantiate import make_model, make_task
from tests.ranks import configure
from tests.recipes.data.chat.styles import TEMPLATES, conversations, write_tokenizer
from tests.recipes.samples import randomised, write_rows

STEPS, SIZE, LR, MOMENTUM, NEW_TOKENS = 3, 5, 0.05, 0.9, 5
PROMPTS = ["red fox", "the blue bird sings over a hill"]
RUN = {"optimizer": "sgd", "optimizer.lr": LR, "optimizer.momentum": MOMENTUM, "clip.max_norm": None}
RUN |= {"train.steps": STEPS, "batch.size": SIZE, "bucket.size_mb": 0.02}
RUN |= {"eval.prompts": PROMPTS, "eval.max_new_tokens": NEW_TOKENS}
LORA = {"lora.rank": 2, "lora.alpha": 6}

_SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_GROUPED = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "qwen3": _GROUPED | _WINDOWS | {"use_sliding_window": True, "attention_bias": True, "tie_word_embeddings": True},
    "gemma3_text": _GROUPED | _WINDOWS | {"final_logit_softcapping": 5.0},
    "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "mamba": {"state_size": 4},
    "bloom": {},
}


def write(folder, kind="qwen3", **settings):
    import transformers

    size = write_tokenizer(folder, TEMPLATES["chatml"])
    write_tokenizer(folder / "words", TEMPLATES["chatml"])  # Apart from the model, it needs no `transformers`.
    ids = {"vocab_size": size, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | ids | KINDS[kind] | settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config), std=0.15)
    for name, parameter in model.named_parameters():
        parameter.data += "norm" in name or "ln_" in name
    model.save_pretrained(folder)
    write_rows(folder / "train.jsonl", conversations(STEPS * SIZE + 2))
    write_rows(folder / "eval.jsonl", conversations(4, seed=1))
    return folder


def keys_of(folder, **data):
    files = {"path": str(folder / "train.jsonl"), "eval_path": str(folder / "eval.jsonl")}
    data = {**files, "tokenizer": str(folder / "words"), "seq_len": 256, **data}
    return RUN | {"task._target_": "gacc.recipes.sft.sft", "task.model": {"pretrained": str(folder)}, "task.data": data}


def their_loss(model, tokenizer, rows):
    """The mean loss of the replies. Each one's tokens are those between two renderings of the turns up to it."""
    total = count = 0
    for messages in (row["messages"] for row in rows):

        def ids(end, prompts=False, messages=messages):
            return tokenizer.apply_chat_template(messages[:end], add_generation_prompt=prompts)["input_ids"]

        tokens = torch.tensor([ids(len(messages))])
        labels = torch.full_like(tokens, -100)
        for turn in range(1, len(messages), 2):
            reply = slice(len(ids(turn, True)), len(ids(turn + 1)) - 1)
            labels[0, reply] = tokens[0, reply]
        count += (terms := int((labels >= 0).sum()))
        total = total + terms * model(input_ids=tokens, labels=labels, use_cache=False).loss
    return total / count


def their_samples(model, tokenizer, **options):
    texts = []
    for prompt in PROMPTS:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**asked, max_new_tokens=NEW_TOKENS, do_sample=False, **options)[
            0, asked["input_ids"].size(1) :
        ]
        texts.append(tokenizer.decode(new).removesuffix("<|im_end|>").removesuffix("</s>"))
    return texts


def reference(folder, lora=None, **options):
    """The losses, scores, samples and trained weights of a plain run. `options` are those of `peft` for `lora`."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if lora:
        config = configure(keys_of(folder) | lora)
        first = make_model(make_task(config), config.seed, config.lora).state_dict()
        settings = {"r": config.lora.rank, "lora_alpha": config.lora.alpha, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(**settings | options))
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.data.copy_(first[_ours(name)].flatten(0, -2))
    rows, held_out = ([*map(json.loads, (folder / name).open())] for name in ("train.jsonl", "eval.jsonl"))
    trained = {_ours(name): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer, losses = torch.optim.SGD(trained.values(), LR, MOMENTUM), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := their_loss(model, tokenizer, rows[step * SIZE : (step + 1) * SIZE])).backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        score = their_loss(model.eval(), tokenizer, held_out).item()
        samples = their_samples(model, tokenizer, eos_token_id=[1, 3])
    weights = {name: _stacked(name, p.detach(), model.config) for name, p in trained.items()}
    return SimpleNamespace(losses=losses, score=score, samples=samples, weights=weights, model=model, held_out=held_out)


def _stacked(name, factor, config):
    """`peft` has the adapters of all the experts in one matrix."""
    if "_lora.lora_A" in name:
        return factor.unflatten(0, (config.num_experts, -1))
    if "_lora.lora_B" in name:
        return factor.unflatten(1, (-1, config.num_experts)).permute(2, 0, 1)
    return factor


def _ours(name):
    name = name.replace("experts.base_layer.lora", "experts.gate_up_proj_lora.lora")
    name = name.replace("experts.lora", "experts.down_proj_lora.lora")
    return name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")
