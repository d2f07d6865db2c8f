"""`+recipe=dpo` beside TRL's `DPOTrainer`, whole and with LoRA, on one rank of two threads.

A turn is one epoch from the first weights, with the reference's forwards. Loading and tokenising are left out. Both get
the same ids, the same pairs in each update, and the same optimizer and allocator settings.
"""

import argparse
import functools
import gc
import json
import math
import os
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import sft, tables
from benchmarks.best import KeepingPages
from benchmarks.options import is_chosen
from benchmarks.recipes import composed
from benchmarks.teams import compare
from gacc.launcher.assembly.instantiate import make_task
from gacc.launcher.assembly.job import build_job
from gacc.launcher.config.load import from_dict
from gacc.launcher.distributed.world import World
from gacc.launcher.report.jsonl import JsonLines
from gacc.launcher.report.records import Plan
from gacc.launcher.training.run import Run

UPDATES = 3
METHODS = {"whole": [], "lora": ["lora.rank=16"]}


class Epochs:
    """`build` gives a function that trains for one epoch and returns the last loss."""

    def __init__(self, build: Callable[[], Callable[[], float]]) -> None:
        self._build = build
        self._train: Callable[[], float] | None = None

    def reset(self) -> None:
        self._train = None
        gc.collect()
        self._train = self._build()

    def __call__(self) -> float:
        assert self._train is not None
        return self._train()


@dataclass
class Gacc:
    tree: dict[str, Any]

    def __call__(self, world: World) -> Epochs:
        return Epochs(functools.partial(self._build, world))

    def _build(self, world: World) -> Callable[[], float]:
        job = build_job(from_dict(self.tree), world)
        job.state.eval = None
        logger = JsonLines(Path(os.devnull))
        logger.open(Plan(Path(os.devnull), job.steps, 0, job.summary))
        return lambda: Run(job, logger, None).run().loss or math.nan


@dataclass
class Trl:
    tree: dict[str, Any]
    micro_batch: int = 1
    precomputes: bool = True
    """Whether it takes the reference's log-probabilities first, and so holds no second model."""

    def __call__(self, world: World) -> Epochs:
        return Epochs(self._build)

    def _build(self) -> Callable[[], float]:
        import peft
        import transformers

        transformers.logging.disable_progress_bar()
        config = from_dict(self.tree)
        rank = config.lora.rank
        adapter = None
        if rank:
            adapter = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = transformers.AutoModelForCausalLM.from_pretrained(config.model.pretrained, attn_implementation="sdpa")
        trainer = trl_trainer(config, model, self.micro_batch, adapter, precompute_ref_log_probs=self.precomputes)
        if rank:
            sft.copy_first_adapters(make_task(config), config, trainer.model)
        return lambda: trl_losses(trainer)[-1]


def _trl_row(pair: Any) -> dict[str, list[int]]:
    (chosen,), (rejected,) = pair
    return {
        "prompt_ids": chosen.ids[: chosen.prompt_length()].tolist(),
        "chosen_ids": chosen.trained_labels().tolist(),
        "rejected_ids": rejected.trained_labels().tolist(),
    }


def trl_trainer(config: Any, model: Any, micro_batch: int, peft_config: Any = None, **settings: Any) -> Any:
    """`DPOTrainer` on gacc's token ids, in their order. `settings` are more of `DPOConfig`'s."""
    import datasets
    import transformers
    from trl import DPOConfig, DPOTrainer

    class OnIds(DPOTrainer):
        """It tokenises nothing, and leaves the reference's pass to `train`."""

        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def train(self) -> Any:
            if self.args.precompute_ref_log_probs:
                self.train_dataset = super()._precompute_ref_logps(self.train_dataset, "train", micro_batch)
            return super().train()

    datasets.disable_progress_bars()
    datasets.disable_caching()  # A later turn would find the reference's values there.
    rows = [_trl_row(pair) for pair in make_task(config).dataset("train")]
    settings = sft.trl_settings(config, micro_batch) | {"max_steps": len(rows) // config.batch.size} | settings
    trainer = OnIds(
        model,
        args=DPOConfig(tempfile.gettempdir(), pad_to_multiple_of=None, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(config.model.pretrained),
        peft_config=peft_config,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trl_losses(trainer: Any) -> list[float]:
    trainer.train()
    return [float(row["loss"]) for row in trainer.state.log_history if "loss" in row]


def _write_pairs(folder: Path, count: int) -> None:
    """The conversations of `benchmarks.sft`. Each gets a rejected reply of about the length of its own."""
    chats = [json.loads(line) for line in (folder / "chats.jsonl").read_text().splitlines()]
    words = sorted({word for chat in chats for word in chat["completion"].split()})
    draw = random.Random(0)
    with (folder / "pairs.jsonl").open("w") as file:
        for chat in chats[:count]:
            length = max(round(len(chat["completion"].split()) * draw.uniform(0.5, 1.5)), 1)
            rejected = " ".join(["the", *draw.choices(words, k=length - 1)])
            print(json.dumps({"prompt": chat["prompt"], "chosen": chat["completion"], "rejected": rejected}), file=file)


def main(options: argparse.Namespace) -> None:
    if not all(map(find_spec, ("trl", "peft"))):
        print("dpo needs trl and peft: pip install -e '.[bench]'")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, *keys = sft.write_workload(folder, functools.partial(sft.llama, tiny=options.tiny, large=options.large))
        _write_pairs(folder, sft.BATCH_SIZE * (1 if options.tiny else UPDATES))
        keys = [key for key in keys if not key.startswith("data.path=")]
        keys += [f"data.{key}={folder}/pairs.jsonl" for key in ("path", "eval_path")]
        for method, more in METHODS.items():
            if is_chosen(method, options):
                _compare(method, composed("+recipe=dpo", *keys, *more), options)


def _timed(trainers: dict[str, Any], turns: int, warm_up: int = 1) -> dict[str, Any]:
    return compare(trainers, 1, turns, steps=1, threads=2, warm_up=warm_up, tolerance=1e-4)


def _name(peer: Trl) -> str:
    return f"TRL, micro-batches of {peer.micro_batch}{', precomputed' if peer.precomputes else ''}"


def _fastest(tree: dict[str, Any]) -> Trl:
    """It tries one setting at a time, since all of them together would fill the machine's memory."""
    by_seconds = {}
    for peer in Trl(tree), Trl(tree, precomputes=False), Trl(tree, micro_batch=2), Trl(tree, micro_batch=4):
        (figures,) = _timed({"": KeepingPages(peer)}, turns=1, warm_up=0).values()
        print(f"{_name(peer)}: {figures.seconds:.1f} s, {tables.megabytes(figures.peak)} MB", flush=True)
        by_seconds[figures.seconds] = peer
    return by_seconds[min(by_seconds)]


def _compare(method: str, tree: dict[str, Any], options: argparse.Namespace) -> None:
    print(f"\ntokens: {make_task(from_dict(tree)).describe()['tokens']}")
    peer = _fastest(tree) if options.sweep else Trl(tree, precomputes=method == "whole")  # What the sweep finds.
    figures = _timed({"gacc": Gacc(tree), _name(peer): KeepingPages(peer)}, options.turns)
    tables.trainers(f"+recipe=dpo, {method}", figures, "an epoch")
