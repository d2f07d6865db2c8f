"""`+recipe=sft` beside TRL's `SFTTrainer`, whole and with LoRA, on one rank of two threads.

Both get the same weights, the same conversations in each update, the same loss terms, optimizer and allocator settings.
"""

import argparse
import functools
import json
import math
import queue
import random
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import tables
from benchmarks.best import KeepingPages
from benchmarks.ours import Gacc
from benchmarks.recipes import composed
from benchmarks.teams import Step, compare
from gacc.launcher.assembly.instantiate import describe_model, first_weights, make_task
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.model import lora
from gacc.recipes.data.tokenizers import loading

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE, MEAN, SIGMA, TRAINED = 8, 115, 0.6, 0.35
"""Conversations in an update; the mean and the spread of their log-normal lengths; the share of trained tokens."""
FRAME = 10
"""Tokens that the template adds to a question and its reply."""
TEMPLATE = "{% for x in messages %}<|im_start|>{{ x.role + '\n' + x.content }}<|im_end|>{{ '\n' }}{% endfor %}"
TEMPLATE += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"


def write_workload(folder: Path, tiny: bool) -> None:
    import transformers

    tokenizer = loading.load(TOKENIZER, "data.tokenizer")
    tokenizer.set_chat_templates({"default": TEMPLATE})
    tokenizer.save(folder)
    torch.manual_seed(0)
    layers, width = (1, 48) if tiny else (24, 384)
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.size, num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width,
        num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=True, max_position_embeddings=2048,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = sorted(token[1:] for token in tokenizer.backend.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())
    words, draw = [word for word in words if word.isascii()], random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(64 * SIZE):
            length = draw.lognormvariate(math.log(MEAN) - SIGMA**2 / 2, SIGMA)
            counts = max(round(length * (1 - TRAINED)) - FRAME, 1), max(round(length * TRAINED) - 1, 1)
            prompt, completion = (" ".join(["a", *draw.choices(words, k=count - 1)]) for count in counts)
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)


def trl(tree: dict[str, Any], padding_free: bool, micro_batch: int, world: World) -> Step:
    """`SFTTrainer` owns its loop, which is let go for one update at a time. It gets gacc's ids and labels."""
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    config = from_dict(tree)
    task, rank = make_task(config), config.lora.rank
    asked, losses = threading.Semaphore(0), queue.Queue()

    class Gate(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            losses.put(float(logs["loss"]))
            asked.acquire()

    rows = [
        {"input_ids": ids, "labels": [id if is_trained else -100 for id, is_trained in zip(ids, trained, strict=True)]}
        for ids, trained in ((chat.ids.tolist(), chat.trained) for chat in task.dataset("train"))
    ]
    arguments = SFTConfig(
        tempfile.gettempdir(), per_device_train_batch_size=micro_batch, gradient_accumulation_steps=SIZE // micro_batch,
        padding_free=padding_free, max_length=None, activation_checkpointing=False, bf16=False, use_cpu=True,
        learning_rate=config.optimizer.lr, weight_decay=0.0, lr_scheduler_type="constant", optim="adamw_torch_fused",
        train_sampling_strategy="sequential", max_steps=10**6, logging_steps=1, save_strategy="no", report_to=[],
        disable_tqdm=True,
    )  # fmt: skip
    folder = config.model.pretrained
    loop = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa"), arguments,
        train_dataset=datasets.Dataset.from_list(rows), callbacks=[Gate()],
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=rank and peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
    )  # fmt: skip
    loop.remove_callback(transformers.PrinterCallback)
    if rank:
        _copy_first_adapters(task, config, loop.model)

    def step() -> float:
        asked.release()
        return losses.get(timeout=300)

    step.loop = lambda: (asked.acquire(), loop.train())
    return step


def _copy_first_adapters(task: Any, config: Any, theirs: torch.nn.Module) -> None:
    """Gives `peft` the matrices that gacc draws, so that the later losses agree too."""
    model = describe_model(task, config.seed)
    lora.adapt(task, model, config.lora, config.seed)
    first = first_weights(task, model, config.seed)
    for name, parameter in theirs.named_parameters():
        if "lora_A" in name:
            first.fill(name.removeprefix("base_model.model.").replace(".default", ""), 0, parameter.data.view(-1))


def main(options: argparse.Namespace) -> None:
    if not all(map(find_spec, ("trl", "peft"))):
        print("sft needs trl and peft: pip install -e '.[bench]'")
        return
    with tempfile.TemporaryDirectory() as name:
        write_workload(folder := Path(name), options.tiny)
        keys = ["+recipe=sft", f"model.pretrained={folder}", f"data.path={folder}/chats.jsonl", "data.shuffle=false"]
        keys += [f"batch.size={SIZE}"]
        keys += ["schedule=constant", "schedule.warmup_steps=0", f"data.cache_dir={folder}/cache"]
        for heat, more in {"whole": [], "lora": ["lora.rank=16"]}.items():
            if not options.only or heat in options.only:
                _heat(heat, composed(*keys, *more), options)


def _heat(heat: str, tree: dict[str, Any], options: argparse.Namespace) -> None:
    """Meets one peer at a time, since all of them together would fill the machine's memory."""
    kinds = {"TRL padding-free": (True, SIZE), "TRL padded": (False, SIZE), "TRL, micro-batches of 1": (False, 1)}
    print(f"\ntokens: {make_task(from_dict(tree)).describe()['tokens']}")
    for name, kind in list(kinds.items())[: 1 if options.tiny else None]:
        trainers = {"gacc": Gacc(tree), name: KeepingPages(functools.partial(trl, tree, *kind))}
        figures = compare(trainers, 1, options.turns, steps=1 if options.tiny else 2, threads=2, tolerance=1e-4)
        first = " and ".join(f"{each.losses[0]:.5f}" for each in figures.values())
        tables.trainers(f"+recipe=sft, {heat}, with first losses of {first}", figures, "gacc")
