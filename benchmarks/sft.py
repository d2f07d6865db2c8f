"""`+recipe=sft` beside TRL's `SFTTrainer`, whole, with LoRA and with QLoRA, on one rank of two threads.

Both get the same weights, the same conversations in each update, the same loss terms, optimizer and allocator settings.
"""

import argparse
import functools
import json
import math
import random
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import tables
from benchmarks.best import KeepingPages
from benchmarks.gated import GatedTrainer
from benchmarks.options import is_chosen
from benchmarks.ours import Gacc
from benchmarks.recipes import composed
from benchmarks.teams import Step, compare
from gacc.launcher.assembly.instantiate import describe_model, first_weights, make_task
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.model import lora
from gacc.recipes.data.tokenizers import loading

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
MEAN_LENGTH = 115
SIGMA = 0.6
"""The spread of the conversations' log-normal lengths."""
TRAINED_SHARE = 0.35
TEMPLATE_TOKENS = 10
"""Tokens that the template adds to a question and its reply."""
TEMPLATE = "{% for x in messages %}<|im_start|>{{ x.role + '\n' + x.content }}<|im_end|>{{ '\n' }}{% endfor %}"
TEMPLATE += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
METHODS = {"whole": [], "lora": ["lora.rank=16"], "qlora": ["lora.rank=16", "lora.quantize=nf4"]}
PEERS = {
    "TRL padding-free": {"padding_free": True, "micro_batch": BATCH_SIZE},
    "TRL padded": {"padding_free": False, "micro_batch": BATCH_SIZE},
    "TRL, micro-batches of 1": {"padding_free": False, "micro_batch": 1},
}


def llama(vocab_size: int, tiny: bool, large: bool = False) -> Any:
    import transformers

    layers, width = (8, 768) if large else (24, 384)
    if tiny:
        layers, width = 1, 48
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        max_position_embeddings=2048,
    )
    return transformers.LlamaForCausalLM(config)


def _write_chats(path: Path, vocabulary: dict[str, int]) -> None:
    """Every word is one token, so the lengths are known."""
    after_a_space = [token.removeprefix("Ġ") for token in vocabulary if token.startswith("Ġ")]
    words = sorted(word for word in after_a_space if word.isalpha() and word.isascii())
    draw = random.Random(0)

    def text(tokens: int) -> str:
        return " ".join(["a", *draw.choices(words, k=max(tokens, 1) - 1)])

    with path.open("w") as file:
        for _ in range(64 * BATCH_SIZE):
            length = draw.lognormvariate(math.log(MEAN_LENGTH) - SIGMA**2 / 2, SIGMA)
            prompt = text(round(length * (1 - TRAINED_SHARE)) - TEMPLATE_TOKENS)
            completion = text(round(length * TRAINED_SHARE) - 1)
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)


def write_workload(folder: Path, make_model: Callable[[int], Any]) -> list[str]:
    """Writes the conversations, and a model for the vocabulary's size. Returns the overrides that train on them."""
    tokenizer = loading.load(TOKENIZER, "data.tokenizer")
    tokenizer.set_chat_templates({"default": TEMPLATE})
    tokenizer.save(folder)
    torch.manual_seed(0)
    make_model(tokenizer.size).save_pretrained(folder)
    _write_chats(folder / "chats.jsonl", tokenizer.backend.get_vocab())
    return [
        "+recipe=sft",
        f"model.pretrained={folder}",
        f"data.path={folder}/chats.jsonl",
        f"data.cache_dir={folder}/cache",
        "data.shuffle=false",
        f"batch.size={BATCH_SIZE}",
        "schedule=constant",
        "schedule.warmup_steps=0",
    ]


def _trl_row(chat: Any) -> dict[str, list[int]]:
    ids = chat.ids.tolist()
    labels = [token if is_trained else -100 for token, is_trained in zip(ids, chat.trained, strict=True)]
    return {"input_ids": ids, "labels": labels}


def trl_settings(config: Any, micro_batch: int) -> dict[str, Any]:
    """The arguments that make any of TRL's trainers train as gacc does under `config`."""
    return {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": config.batch.size // micro_batch,
        "max_length": None,
        "activation_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "learning_rate": config.optimizer.lr,
        "weight_decay": 0.0,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "max_steps": 10**6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def trl_trainer(config: Any, model: Any, micro_batch: int, peft_config: Any = None, **settings: Any) -> Any:
    """`SFTTrainer` on gacc's token ids and labels, in their order. `settings` are more of `SFTConfig`'s."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    rows = [_trl_row(chat) for chat in make_task(config).dataset("train")]
    arguments = SFTConfig(tempfile.gettempdir(), **trl_settings(config, micro_batch), **settings)
    return SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(config.model.pretrained),
        peft_config=peft_config,
    )


def trl(tree: dict[str, Any], world: World, *, padding_free: bool, micro_batch: int) -> Step:
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    config = from_dict(tree)
    rank = config.lora.rank
    peft_config = None
    if rank:
        peft_config = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    loading_options = {"attn_implementation": "sdpa"}
    if config.lora.quantize:
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        loading_options["quantization_config"] = nf4
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.pretrained, **loading_options)
    trainer = trl_trainer(config, model, micro_batch, peft_config, padding_free=padding_free)
    if rank:
        copy_first_adapters(make_task(config), config, trainer.model)
    return GatedTrainer(trainer)


def copy_first_adapters(task: Any, config: Any, theirs: torch.nn.Module) -> None:
    """Gives `peft` the matrices that gacc draws, so that the later losses agree too."""
    model = describe_model(task, config.seed)
    lora.adapt(task, model, config.lora, config.seed)
    first = first_weights(task, model, config.seed)
    for name, parameter in theirs.named_parameters():
        if "lora_A" in name:
            our_name = name.removeprefix("base_model.model.").replace(".default", "")
            first.fill(our_name, 0, parameter.data.view(-1))


def main(options: argparse.Namespace) -> None:
    if not all(map(find_spec, ("trl", "peft", "bitsandbytes"))):
        print("sft needs trl, peft and bitsandbytes: pip install -e '.[bench]'")
        return
    with tempfile.TemporaryDirectory() as name:
        keys = write_workload(Path(name), functools.partial(llama, tiny=options.tiny))
        for method, more in METHODS.items():
            if is_chosen(method, options):
                _compare_with_peers(method, composed(*keys, *more), options)


def _compare_with_peers(method: str, tree: dict[str, Any], options: argparse.Namespace) -> None:
    """Meets one peer at a time, since all of them together would fill the machine's memory."""
    print(f"\ntokens: {make_task(from_dict(tree)).describe()['tokens']}")
    names = ["TRL padding-free"] if options.tiny else list(PEERS)
    steps = 1 if options.tiny else 2
    for name in names:
        trainers = {"gacc": Gacc(tree), name: KeepingPages(functools.partial(trl, tree, **PEERS[name]))}
        figures = compare(trainers, 1, options.turns, steps, threads=2, tolerance=1e-4)
        first_losses = " and ".join(f"{each.losses[0]:.5f}" for each in figures.values())
        tables.trainers(f"+recipe=sft, {method}, with first losses of {first_losses}", figures)
